// Each fused path against the same expression with fusion off.

#include <cmath>

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/tests/support/parts.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Fusion);

using Values = std::vector<std::vector<float>>;

struct NormOutcome {
  std::vector<float> result;
  Values gradients;
};

struct NormTrial {
  Device device;
  int64_t channels;
  float in_input = 1;
  float in_seed = 1;

  NormOutcome run(const Expression& expression, const ExecutionOptions& options) const {
    manual_seed(5);
    const ExecutionScope execution(options);
    const PrecisionScope precision(Precision::kFp16);
    const auto draw = [&](const Shape& shape, float planted) {
      std::vector<float> values = random_normal(shape).values();
      std::fill_n(values.end() - 3 * channels, 2 * channels, planted);
      return Tensor::from_values(values, shape, DType::kFloat16, device);
    };
    Parts parts{device};
    const Tensor y = expression(parts, parts.keep(draw({4, 9, 7, channels}, in_input)));
    backward(y, draw(y.shape(), in_seed));
    return {y.values(), parts.gradients()};
  }
};

std::vector<bool> finite_places(const std::vector<float>& values) {
  std::vector<bool> places(values.size());
  std::transform(values.begin(), values.end(), places.begin(), [](float value) { return std::isfinite(value); });
  return places;
}

bool are_finite(const Values& all) {
  return std::ranges::all_of(all,
                             [](const auto& values) { return std::ranges::count(finite_places(values), false) == 0; });
}

// One norm over all would hide a wrong small one.
void expect_each_close(const Values& actual, const Values& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i)
    EXPECT_TRUE(is_close_overall(actual[i], expected[i], tolerance)) << "gradient " << i;
}

void check_norm_fused(const Expression& expression, Device device, bool reorders_sums = false) {
  // On a GPU the sums are always taken in another order, which can flip a ReLU.
  const double tolerance = device.is_cuda() || reorders_sums ? 0.03 : 0;
  const ExecutionOptions unfused{.deterministic = true, .fuse = false};
  const ExecutionOptions variants[] = {
      {.deterministic = true, .conv_kernels = ConvKernels::kMezzo, .recompute_above = 0, .recompute_from = 0},
      {.conv_kernels = ConvKernels::kCudnn}};
  for (const int64_t channels : {16, 5}) {
    for (const ExecutionOptions& fused : variants) {
      SCOPED_TRACE(testing::Message() << channels << " channels, kernels " << static_cast<int>(fused.conv_kernels));
      const NormTrial clean{device, channels};
      const NormOutcome expected = clean.run(expression, unfused);
      const NormOutcome actual = clean.run(expression, fused);
      EXPECT_TRUE(is_close_overall(actual.result, expected.result, tolerance / 10));
      expect_each_close(actual.gradients, expected.gradients, tolerance);

      for (const float bad : {kNan, kInf, -kInf}) {
        const NormTrial forward{device, channels, bad};
        EXPECT_EQ(finite_places(forward.run(expression, fused).result),
                  finite_places(forward.run(expression, unfused).result));
        EXPECT_FALSE(are_finite(forward.run(expression, fused).gradients));
        EXPECT_FALSE(are_finite(NormTrial{device, channels, 1, bad}.run(expression, fused).gradients));
      }
    }
  }
}

Tensor unit(Parts& parts, const Tensor& x) { return parts.batch_norm(parts.conv(x)); }

TEST_P(Fusion, ConvNormReluConv) {
  check_norm_fused([](Parts& parts, const Tensor& x) { return unit(parts, relu(unit(parts, x))); }, device);
}

TEST_P(Fusion, ResidualBlocks) {
  check_norm_fused(
      [](Parts& parts, const Tensor& x) {
        const Tensor y = relu(unit(parts, x) + x);
        return relu(y + unit(parts, y));
      },
      device);
}

TEST_P(Fusion, ProjectionShortcut) {
  check_norm_fused(
      [](Parts& parts, const Tensor& x) {
        const Tensor y = relu(unit(parts, x));
        const Tensor branch = unit(parts, y);
        return relu(branch + parts.batch_norm(parts.conv(y, 1)));
      },
      device);
}

TEST_P(Fusion, DroppedSamples) {
  check_norm_fused(
      [](Parts& parts, const Tensor& x) {
        Tensor y = relu(drop_path(unit(parts, x), 0.4F) + x);
        const Tensor branch = drop_path(unit(parts, y), 0.3F);
        y = relu(branch + parts.batch_norm(parts.conv(y, 1)));
        y = y + drop_path(unit(parts, y), 0.5F);
        return parts.conv(relu(drop_path(unit(parts, y), 0.2F)));
      },
      device);
}

TEST_P(Fusion, AddWithNoRelu) {
  check_norm_fused([](Parts& parts, const Tensor& x) { return parts.conv(unit(parts, x) + x); }, device);
}

// Its buffer grows twice. In the second form, each layer joins all the parts anew.
TEST_P(Fusion, NormsOfChannelsThatGrow) {
  for (const bool joins_all : {false, true}) {
    check_norm_fused(
        [=](Parts& parts, Tensor x) {
          Tensors all = {x};
          for (const int64_t growth : {8, 16, 64, 64, 8}) {
            all.push_back(conv2d(relu(parts.batch_norm(x)), parts.leaf({growth, 1, 1, x.size(3)}, 0.2F)));
            x = concatenate(joins_all ? all : Tensors{x, all.back()}, 3);
          }
          return parts.batch_norm(x);
        },
        device, true);
  }
}

TEST_P(Fusion, ChannelsThatGrowTwoWaysOrAreWritten) {
  const auto outputs = [&](bool fuse) {
    manual_seed(3);
    const ExecutionScope execution({.fuse = fuse});
    Parts parts{device};
    const auto part = [&] { return parts.leaf({4, 3, 3, 8}) * 2; };
    const auto norm = [&](const Tensor& x) { return parts.batch_norm(x).values(); };
    const Tensor fixed = random_normal({4, 3, 3, 8}).to(device);
    const Tensor second = part();
    Values all = {norm(concatenate({fixed, second}, 3))};
    // As wide as both, and half as long.
    all.push_back(norm(concatenate({reshape(fixed, {18, 16}), parts.leaf({18, 8}) * 2}, 1)));
    all.push_back(norm(concatenate({fixed, second}, 3)));
    const Tensor left = concatenate({fixed, second, part()}, 3);
    all.push_back(norm(left));
    all.push_back(norm(concatenate({fixed, second, part()}, 3)));
    fixed.copy_from(random_normal(fixed.shape()));
    all.push_back(norm(concatenate({fixed, second, part(), part()}, 3)));
    all.push_back(norm(concatenate({left, part()}, 3)));
    all.push_back(left.values());
    return all;
  };
  expect_each_close(outputs(true), outputs(false), 1e-5);
}

TEST_P(Fusion, NormReluPool) {
  check_norm_fused([](Parts& parts, const Tensor& x) { return max_pool2d(relu(unit(parts, x)), {3, 2, 1}); }, device);
  check_norm_fused([](Parts& parts, const Tensor& x) { return max_pool2d(unit(parts, x), {3, 2}); }, device);
  check_norm_fused(
      [](Parts& parts, const Tensor& x) { return parts.conv(max_pool2d(relu(unit(parts, x)), {2, 2, 1})); }, device);
}

TEST_P(Fusion, EachActivationBehindANorm) {
  for (const auto activation : {gelu, gelu_tanh, silu, hard_swish, relu6}) {
    check_norm_fused(
        [=](Parts& parts, const Tensor& x) {
          const Tensor y = activation(unit(parts, activation(unit(parts, x))));
          // Windows of one pixel leave some out as larger ones do, and have no near-tie for a rounding to decide.
          return max_pool2d(activation(parts.batch_norm(parts.conv(y) + y)), {1, 2});
        },
        device);
  }
}

// A product of this many rows has a kernel that takes a slope, but only at its own input.
TEST_P(Fusion, ANormAndAnActivationBeforeALinearLayer) {
  for (const auto activation : {gelu, hard_swish}) {
    check_norm_fused([=](Parts& parts, const Tensor& x) { return parts.linear(activation(parts.batch_norm(x)), 8); },
                     device);
  }
}

TEST_P(Fusion, AnInvertedResidualWithSqueezeAndExcite) {
  for (const auto [filter, stride] : {std::pair{3, 1}, {5, 2}}) {
    check_norm_fused(
        [=](Parts& parts, const Tensor& x) {
          const Tensor y = silu(parts.batch_norm(parts.depthwise(silu(unit(parts, x)), filter, stride)));
          return unit(parts, parts.squeeze_and_excite(y));
        },
        device);
  }
}

// These 272 channels take two blocks across, and each sample two slices.
TEST_P(Fusion, SqueezeAndExciteOfAnActivationThatIsNeverStored) {
  for (const auto activation : {silu, hard_swish, relu}) {
    check_norm_fused(
        [=](Parts& parts, const Tensor& x) {
          const Tensor y = activation(parts.batch_norm(conv2d(x, parts.leaf({272, 1, 1, x.size(3)}))));
          const Tensor result = parts.squeeze_and_excite(y);
          EXPECT_EQ(node_of(y) != nullptr, x.device().is_cuda() && execution().fuse);
          return result;
        },
        device);
  }
}

TEST_P(Fusion, SqueezeAndExciteOfAViewOrWithASecondMean) {
  check_norm_fused(
      [](Parts& parts, const Tensor& x) {
        return parts.squeeze_and_excite(reshape(silu(unit(parts, x)), {2, 9, 7, 2 * x.size(3)}));
      },
      device);
  check_norm_fused(
      [](Parts& parts, const Tensor& x) {
        const Tensor y = silu(unit(parts, x));
        const Tensor means = reshape(global_avg_pool(y), {4, 1, 1, x.size(3)});
        return parts.squeeze_and_excite(y) + means;
      },
      device);
}

TEST_P(Fusion, ANormThatIsUsedTwice) {
  const Expression twice = [](Parts& parts, const Tensor& x) {
    const Tensor y = unit(parts, x);
    return relu(y) * sigmoid(y);
  };
  const NormTrial trial{device, 16};
  expect_each_close(trial.run(twice, {}).gradients, trial.run(twice, {.fuse = false}).gradients, 0.01);
}

TEST_P(Fusion, StopsAtADetachedTensor) {
  Parts parts{device};
  const Tensor y = parts.batch_norm(parts.leaf({4, 8}));
  EXPECT_FALSE(requires_grad(relu(y.detach())));
  const Tensor cut = require_grad(y.detach());
  backward(sum(relu(cut)));
  for (const std::vector<float>& gradient : parts.gradients()) EXPECT_EQ(gradient, std::vector<float>(gradient.size()));
  EXPECT_GT(sum(grad(cut)).item(), 0);
}

TEST_P(Fusion, NeedsNothingButThePublicOps) {
  Parts parts{device};
  const Tensor x = random_normal({2, 4, 4, 8}).to(device);
  const std::shared_ptr<Node> node = relu(x + unit(parts, x)).impl().node;
  EXPECT_EQ(node->op, "batch_norm");
  EXPECT_EQ(node->inputs[0]->op, "conv2d");
}

TEST_P(Fusion, PendingWorkSeesItsInputsAsTheyWere) {
  const Tensor x = Tensor::full({1, 1, 1, 8}, 1, DType::kFloat32, device);
  const Tensor y = conv2d(x, x);
  x.fill(2);
  EXPECT_TRUE(has_values(y, {8}));
}

}  // namespace

}  // namespace mezzo
