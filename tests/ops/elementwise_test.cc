#include <cmath>
#include <numbers>

#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Elementwise);

TEST_P(Elementwise, Activations) {
  const auto check = [&](const char* name, const std::function<Tensor(const Tensor&)>& op, double (*function)(double),
                         float low = -4) {
    SCOPED_TRACE(name);
    for (const Shape& shape : {Shape{3, 7}, Shape{5, 16}}) {
      check_op({{random_uniform(shape, low, 4)},
                [&](const Tensors& x) { return op(x[0]); },
                [&](const Arrays& x) { return reference::map(x[0], function); }},
               device);
    }
  };
  check("relu", relu, [](double x) { return std::max(x, 0.0); });
  check("gelu", gelu, [](double x) { return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2; });
  check("silu", silu, [](double x) { return x / (1 + std::exp(-x)); });
  check("sigmoid", sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); });
  check("tanh", [](const Tensor& x) { return tanh(x); }, [](double x) { return std::tanh(x); });
  check("exp", [](const Tensor& x) { return exp(x); }, [](double x) { return std::exp(x); });
  check("log", [](const Tensor& x) { return log(x); }, [](double x) { return std::log(x); }, 0.1F);
  check("constants", [](const Tensor& x) { return (3 - 2 * x) / 4 - 1; }, [](double x) { return (3 - 2 * x) / 4 - 1; });
}

TEST_P(Elementwise, AGainForEachSampleAndChannel) {
  const PrecisionScope precision(Precision::kFp16);
  for (const Shape& shape : {Shape{3, 1, 2, 8}, {2, 40, 30, 24}, {300, 3, 3, 520}}) {
    const Tensor given = random_normal(shape).to(DType::kFloat16);
    const Tensor gains = random_normal({shape[0], 1, 1, shape[3]}).to(DType::kFloat16);
    const Tensor seed = random_normal(shape).to(DType::kFloat16);
    const auto run = [&](Device on, bool fuse) {
      const ExecutionScope execution({.fuse = fuse});
      const Tensor x = require_grad(given.to(on));
      const Tensor gain = require_grad(gains.to(on));
      const Tensor h = x * 1;
      const Tensor y = (reshape(global_avg_pool(h), gain.shape()) + gain) * h;
      backward(y, seed.to(on));
      return std::array{y, grad(x), grad(gain)};
    };
    const auto expected = run(Device::cpu(), false);
    const auto actual = run(device, true);
    for (size_t i = 0; i < 3; ++i) EXPECT_TRUE(is_close(actual[i], expected[i], tolerance_of(Precision::kFp16))) << i;
  }
}

TEST_P(Elementwise, ArithmeticRepeatsTheShorterOperand) {
  const std::pair<Shape, Shape> cases[] = {
      {{3, 5}, {3, 5}}, {{4, 3, 8}, {8}}, {{7}, {9, 7}}, {{2, 8}, {}}, {{1}, {5, 3}}};
  const auto check = [&](auto function) {
    for (const auto& [a, b] : cases) {
      SCOPED_TRACE(testing::PrintToString(std::pair(a, b)));
      check_op({{random_uniform(a, 0.5, 2), random_uniform(b, -2, -0.5)},
                [&](const Tensors& x) { return function(x[0], x[1]); },
                [&](const Arrays& x) { return reference::zip(x[0], x[1], function); }},
               device);
    }
  };
  check(std::plus());
  check(std::minus());
  check(std::multiplies());
  check(std::divides());
}

TEST_P(Elementwise, SumAndMean) {
  for (const Shape& shape : {Shape{1}, Shape{3, 7}, Shape{9001}}) {
    const Tensor input = random_uniform(shape);
    check_op({{input},
              [](const Tensors& x) { return sum(x[0]); },
              [](const Arrays& x) { return reference::total(x[0], 1); }},
             device);
    check_op({{input},
              [](const Tensors& x) { return mean(x[0]); },
              [&](const Arrays& x) { return reference::total(x[0], 1 / static_cast<double>(input.numel())); }},
             device);
  }
}

TEST_P(Elementwise, Losses) {
  const Tensors inputs = {random_normal({5, 7}, 3), random_uniform({5, 7})};
  const auto mean_of = [](const Arrays& x, const std::function<double(double, double)>& loss) {
    return reference::total(reference::zip(x[0], x[1], loss), 1.0 / 35);
  };
  const auto entropy = [](double logit, double target) {
    const double probability = 1 / (1 + std::exp(-logit));
    return -target * std::log(probability) - (1 - target) * std::log(1 - probability);
  };
  check_op({inputs, [](const Tensors& x) { return mse_loss(x[0], x[1]); },
            [&](const Arrays& x) { return mean_of(x, [](double a, double b) { return (a - b) * (a - b); }); }},
           device);
  check_op({inputs, [](const Tensors& x) { return binary_cross_entropy_with_logits(x[0], x[1]); },
            [&](const Arrays& x) { return mean_of(x, entropy); }},
           device);
  EXPECT_TRUE(refuses([] { mse_loss(Tensor::zeros({3, 1}), Tensor::zeros({3})); }, {"mse", "[3, 1]", "[3]"}));
}

TEST_P(Elementwise, BiasGradientAddsUpManyRows) {
  for (const int64_t width : {3, 40, 5000}) {
    const int64_t rows = 2'000'000 / width;
    const Tensor bias = require_grad(Tensor::zeros({width}, DType::kFloat16, device));
    backward(sum(Tensor::zeros({rows, width}, DType::kFloat16, device) + bias));
    EXPECT_TRUE(has_values(grad(bias), std::vector(width, static_cast<float>(rows))));
  }
}

TEST_P(Elementwise, ReshapeKeepsOrderAndGradient) {
  const Tensor x = require_grad(Tensor::from_values({1, 2, 3, 4, 5, 6}, {2, 3}, DType::kFloat32, device));
  const Tensor y = reshape(x, {-1, 2});
  EXPECT_EQ(y.shape(), (Shape{3, 2}));
  backward(sum(y * Tensor::from_values({1, 10}, {2}, DType::kFloat32, device)));
  EXPECT_TRUE(has_values(grad(x), {1, 10, 1, 10, 1, 10}));
}

TEST(ElementwiseErrors, NameTheOpAndTheShapes) {
  EXPECT_TRUE(refuses([] { Tensor::zeros({2, 3}) * Tensor::zeros({2}); }, {"multiply", "[2, 3]", "[2]"}));
  EXPECT_TRUE(refuses([] { Tensor::zeros({2}) + Tensor(); }, {"add", "undefined"}));
  EXPECT_TRUE(refuses([] { softmax(Tensor::from_labels({1})); }, {"softmax", "int32"}));
  EXPECT_TRUE(refuses([] { reshape(Tensor::zeros({6}), {4, -1}); }, {"reshape", "[6]", "[4, -1]"}));
  EXPECT_TRUE(refuses([] { reshape(Tensor::zeros({6}), {3}); }, {"reshape"}));
}

TEST_P(Elementwise, RootsPowersAndPiecewiseFunctions) {
  const auto check = [&](const char* name, const std::function<Tensor(const Tensor&)>& op, double (*function)(double),
                         float low = -7) {
    SCOPED_TRACE(name);
    for (const int64_t count : {21, 80}) {
      // A grid that no rounding moves onto a kink.
      std::vector<float> values(count);
      for (int64_t i = 0; i < count; ++i)
        values[i] = std::floor(4 * (low + (7 - low) * static_cast<float>(i) / static_cast<float>(count))) / 4 + 0.125F;
      check_op({{Tensor::from_values(values, {count})},
                [&](const Tensors& x) { return op(x[0]); },
                [&](const Arrays& x) { return reference::map(x[0], function); }},
               device);
    }
  };
  check("sqrt", [](const Tensor& x) { return sqrt(x); }, [](double x) { return std::sqrt(x); }, 0);
  check("rsqrt", [](const Tensor& x) { return rsqrt(x); }, [](double x) { return 1 / std::sqrt(x); }, 0);
  check("cube", [](const Tensor& x) { return pow(x, 3); }, [](double x) { return x * x * x; });
  check("root", [](const Tensor& x) { return pow(x, -0.25F); }, [](double x) { return std::pow(x, -0.25); }, 0);
  check("abs", [](const Tensor& x) { return abs(x); }, [](double x) { return std::abs(x); });
  check("clamp", [](const Tensor& x) { return clamp(x, -1, 2); }, [](double x) { return std::clamp(x, -1.0, 2.0); });
  check("relu6", relu6, [](double x) { return std::clamp(x, 0.0, 6.0); });
  check("leaky", [](const Tensor& x) { return leaky_relu(x, 0.25F); }, [](double x) { return x > 0 ? x : x / 4; });
  check("hard sigmoid", hard_sigmoid, [](double x) { return std::clamp(x + 3, 0.0, 6.0) / 6; });
  check("hard swish", hard_swish, [](double x) { return x * std::clamp(x + 3, 0.0, 6.0) / 6; });
  check("tanh GELU", gelu_tanh,
        [](double x) { return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2; });
  check("where", [](const Tensor& x) { return where(x > 1, x * 2, -x); }, [](double x) { return x > 1 ? 2 * x : -x; });
  check(
      "where, constant", [](const Tensor& x) { return where(x <= 1, x, 5); }, [](double x) { return x <= 1 ? x : 5; });
}

TEST_P(Elementwise, ChoicesAndPowersOfTwoTensors) {
  const auto check = [&](Tensor (*op)(const Tensor&, const Tensor&), double (*function)(double, double)) {
    check_op({{Tensor::from_values({0.5, 1, 1.5, 2, 2.5, 3}, {2, 3}), Tensor::from_values({1.25, 0.75, 2.25}, {3})},
              [&](const Tensors& x) { return op(x[0], x[1]); },
              [&](const Arrays& x) { return reference::zip(x[0], x[1], function); }},
             device);
  };
  check(maximum, [](double a, double b) { return std::max(a, b); });
  check(minimum, [](double a, double b) { return std::min(a, b); });
  check(pow, [](double a, double b) { return std::pow(a, b); });

  const Tensor a = Tensor::from_values({1, 2, 3, kNan}, {4}, DType::kFloat16, device);
  const Tensor b = Tensor::full({}, 2, DType::kFloat16, device);
  EXPECT_TRUE(has_values(a < b, {1, 0, 0, 0}));
  EXPECT_TRUE(has_values(a >= b, {0, 1, 1, 0}));
  EXPECT_TRUE(has_values(is_equal(a, b), {0, 1, 0, 0}));
  EXPECT_TRUE(has_values(where(Tensor::from_labels({0, 7, 0, 0}, device), a, b), {2, 2, 2, 2}));
  for (const Tensor& kept : {maximum(a, b), maximum(b, a), minimum(b, a), clamp(a, 0, 1), relu6(a), hard_sigmoid(a)})
    EXPECT_TRUE(std::isnan(kept.values().back()));
}

TEST_P(Elementwise, TheLargestAlongAnAxis) {
  const Tensor x = require_grad(Tensor::from_values({1, 5, 5, -2, -kInf, -3}, {2, 3}, DType::kFloat16, device));
  EXPECT_TRUE(has_values(argmax(x), {1, 0}));
  EXPECT_TRUE(has_values(argmax(x, 0), {0, 0, 0}));
  EXPECT_EQ(argmax(x, 0, true).shape(), Shape({1, 3}));
  EXPECT_EQ(argmax(x).dtype(), DType::kInt32);
  const Tensor largest = max_along(x, 1);
  EXPECT_TRUE(has_values(largest, {5, -2}));
  backward(sum(largest));
  EXPECT_TRUE(has_values(grad(x), {0, 1, 0, 1, 0, 0}));

  for (const int64_t place : {0, 1234, 4999}) {
    std::vector<float> values = random_normal({5000}).values();
    values[place] = 9;
    EXPECT_EQ(argmax(Tensor::from_values(values, {5000}, DType::kFloat32, device)).item(), place);
    values[77] = kNan;
    EXPECT_TRUE(has_values(argmax(Tensor::from_values(values, {5000, 1}, DType::kFloat32, device), 0), {77}));
  }
}

TEST_P(Elementwise, AChangeOfTypeOrDevicePassesTheGradientOn) {
  const Tensor x = require_grad(Tensor::from_values({1, 2}, {2}));
  backward(sum((x * 3).to(DType::kFloat16).to(device).to(DType::kFloat32)));
  EXPECT_TRUE(has_values(grad(x), {3, 3}));
}

}  // namespace

}  // namespace mezzo
