// Overflows that a fused kernel could lose: between two of its ops, behind a shut ReLU, or beside a mask.

#include <cmath>

#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

class Guards : public OnDevice {
 protected:
  Tensor filled(const Shape& shape, float value, DType dtype = DType::kFloat16) const {
    return require_grad(Tensor::full(shape, value, dtype, device));
  }
  Tensor times(const Tensor& x, float gain) const {
    const auto vector = [&](float value) { return Tensor::full({8}, value, DType::kFloat32, device); };
    return batch_norm(x, vector(gain), vector(0), {false, vector(0), vector(1)});
  }
  bool overflows(const std::function<Tensor()>& work) const {
    const OverflowScope scope(device);
    work().values();
    return scope.reader()();
  }
  static bool has_finite_gradient(const Tensor& leaf, const Tensor& y, float seed) {
    backward(y, Tensor::full(y.shape(), seed, y.dtype(), y.device()));
    return all_finite(grad(leaf));
  }
};
MEZZO_RUN_ON(Guards, "cpu", "cuda");

TEST_P(Guards, ANormsDropAndItsNormalisedShortcut) {
  for (const float value : {40'000.0F, 30'000.0F}) {
    const Tensor x = filled({32, 1, 1, 8}, value);
    EXPECT_EQ(overflows([&] { return drop_path(times(x, 1), 0.5F); }), value > 32'768);
    EXPECT_EQ(overflows([&] { return relu(times(x, -1) + times(x, -1)); }), value > 32'768);
  }
}

TEST_P(Guards, AGradientBehindAShutRelu) {
  for (const float seed : {kInf, 1.0F}) {
    for (const bool with_addend : {false, true}) {
      const Tensor x = filled({2, 8}, -1);
      const Tensor y = with_addend ? times(x, 1) + filled({2, 8}, 0) : times(x, 1);
      EXPECT_EQ(has_finite_gradient(x, relu(y), seed), seed == 1) << with_addend;
    }
  }
}

TEST_P(Guards, EitherTermOfAProductsResidualSum) {
  for (const float value : {10'000.0F, 1.0F}) {
    const auto product = [&](float of) { return linear(filled({2, 8}, of), filled({8, 8}, -1)); };
    EXPECT_EQ(overflows([&] { return product(value) + filled({2, 8}, -kInf); }), value > 1);
    EXPECT_EQ(overflows([&] { return product(value) + product(1); }), value > 1);
    EXPECT_EQ(overflows([&] { return product(1) + product(value); }), value > 1);
  }
}

TEST_P(Guards, AConvolutionsBiasBeforeAReluThatWouldHideIt) {
  for (const float bias : {-40'000.0F, -20'000.0F}) {
    const auto biased = [&] {
      return conv2d(filled({2, 3, 3, 8}, 5'000), filled({8, 1, 1, 8}, -1), {.bias = filled({8}, bias)});
    };
    EXPECT_EQ(overflows([&] { return relu(biased()); }), bias < -30'000);
  }
}

TEST_P(Guards, EachPixelThatAMaxPoolReadsOrLeavesOut) {
  const Tensor doubling = Tensor::full({1, 1, 1, 1}, -2, DType::kFloat16, device);
  for (const Pool2dOptions& options : {Pool2dOptions{2}, {1, 3}, {3, 4, 1}}) {
    for (size_t place = 0; place <= 35; ++place) {
      std::vector<float> values(36, 1);
      values[place] = 40'000;
      values.resize(35);
      const Tensor x = Tensor::from_values(values, {1, 5, 7, 1}, DType::kFloat16, device);
      const ExecutionScope execution({.deterministic = true});
      EXPECT_EQ(overflows([&] { return max_pool2d(conv2d(x, doubling), options); }), place < 35) << place;
    }
  }
}

TEST_P(Guards, ALogitThatTheSoftmaxWouldMakeZero) {
  const Tensor weight = Tensor::from_values({0, -2}, {2, 1}, DType::kFloat16, device);
  const Tensor labels = Tensor::from_labels({0}, device);
  for (const float value : {40'000.0F, 30'000.0F}) {
    const auto loss = [&] { return cross_entropy(linear(filled({1, 1}, value), weight), labels); };
    EXPECT_EQ(overflows(loss), value > 32'768);
    EXPECT_EQ(std::isnan(loss().item()), value > 32'768);
  }
}

TEST_P(Guards, ASlopeAboveOneBehindANorm) {
  for (const float seed : {60'000.0F, 40'000.0F}) {
    const Tensor x = filled({2, 8}, 11);
    EXPECT_EQ(has_finite_gradient(x, hard_swish(times(x, 0.25F)), seed), seed < 50'000);
  }
}

TEST_P(Guards, TheProductsInTheGradientOfASamplesGain) {
  for (const float seed : {300.0F, 200.0F}) {
    const Tensor gain = filled({2, 1, 8}, 1);
    EXPECT_EQ(has_finite_gradient(gain, filled({2, 3, 8}, 300) * gain, seed), seed < 250);
  }
}

TEST_P(Guards, ARowNormsGradientBeforeItMeetsTheStreams) {
  const auto row = [&](const std::vector<float>& values) {
    return Tensor::from_values(values, {1, 8}, DType::kFloat16, device);
  };
  for (const float size : {800.0F, 600.0F}) {
    const Tensor x = require_grad(row({1, -1, 1, -1, 1, -1, 1, -1}));
    const Tensor h = x * 0.01F;
    const Tensor normed = layer_norm(h);
    backward(normed + h * -60, row({1, 1, -1, -1, 1, 1, -1, -1}) * size);
    EXPECT_EQ(static_cast<bool>(all_finite(grad(x))), size < 700);
  }
}

TEST_P(Guards, TheSquareWithinGeluIsNoOverflow) {
  MEZZO_NEEDS_BF16(device);
  const PrecisionScope precision(Precision::kBf16);
  const Tensor x = filled({2, 8}, 1e25F, DType::kBFloat16);
  EXPECT_TRUE(has_finite_gradient(x, gelu_tanh(linear(x, filled({8, 8}, 1, DType::kBFloat16))), 1));
}

}  // namespace
}  // namespace mezzo
