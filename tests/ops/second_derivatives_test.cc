#include <gmock/gmock.h>

#include <random>

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/testing.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/on_device_and_path.h"
#include "mezzo/tests/support/parts.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(SecondDerivatives);

const std::map<std::string, Expression>& twice_differentiable() {
  using P = Parts&;
  using X = const Tensor&;
  static const std::map<std::string, Expression> all = {
      {"linear", [](P parts, X x) { return parts.linear(x, 5); }},
      {"matmul", [](P parts, X x) { return matmul(matmul(x, transpose(x, 2, 3)), matmul(x, parts.leaf({8, 3}))) / 8; }},
      {"conv", [](P parts, X x) { return conv2d(x, parts.leaf({6, 3, 3, 4}, 0.3F), {2, 1, 1, 2, parts.leaf({6})}); }},
      {"batch norm", [](P parts, X x) { return silu(parts.batch_norm(x)); }},
      {"batch norm and a shortcut", [](P parts, X x) { return relu(drop_path(parts.batch_norm(x), 0.3F) + x); }},
      {"batch norm and a depthwise", [](P parts, X x) { return parts.depthwise(relu(parts.batch_norm(x)), 3, 1); }},
      {"frozen batch norm",
       [](P parts, X x) {
         return parts.batch_norm(x, {false, parts.leaf({8}).detach(), abs(parts.leaf({8}).detach()) + 1});
       }},
      {"row norms", [](P parts, X x) { return parts.layer_norm(x) + rms_norm(x, parts.leaf({8})) + l2_normalize(x); }},
      {"group norm", [](P parts, X x) { return group_norm(x, 2, parts.leaf({8}), parts.leaf({8})); }},
      {"norm by hand", [](P parts, X x) { return x * rsqrt(mean_along(x * x, -1, true) + 0.1F) * parts.leaf({8}); }},
      {"pools", [](P, X x) { return max_pool2d(x, {3, 2, 1}) * avg_pool2d(x); }},
      {"squeeze and excite", [](P parts, X x) { return parts.squeeze_and_excite(x); }},
      {"activations", [](P, X x) { return gelu(x) + gelu_tanh(x) * sigmoid(x) + softplus(x) + elu(x, 0.5F) + erf(x); }},
      {"pieces",
       [](P, X x) {
         return leaky_relu(x) + relu6(x) + abs(x) + clamp(x, -1, 1) * hard_swish(x) + where(x > 0, x, x * x);
       }},
      {"arithmetic",
       [](P parts, X x) { return (x - parts.leaf({8})) / (x * x + 1) + sqrt(exp(x) + 1) + log(pow(x, 2) + 1); }},
      {"powers", [](P, X x) { return pow(sin(x) + 2, cos(x)) + maximum(x, x * x); }},
      {"softmax", [](P, X x) { return softmax(x) * log_softmax(x); }},
      {"losses",
       [](P, X x) { return x * (mse_loss(x, sin(x)) + binary_cross_entropy_with_logits(x, sigmoid(x * x))); }},
      {"views",
       [](P, X x) { return concatenate({slice(x, 1, 1, 3), transpose(x, 1, 2).clone()}, 1) * sum_along(x, 1, true); }},
      {"dropout", [](P, X x) { return dropout(x, 0.25F).view({4, 8}, 8); }}};
  return all;
}

TEST_P(SecondDerivatives, APenaltysGradientMatchesFiniteDifferences) {
  for (const auto& [name, expression] : twice_differentiable()) {
    SCOPED_TRACE(name);
    const auto penalty_of = [&](Parts& parts) {
      manual_seed(2);
      const Tensor x = parts.leaf({2, 4, 4, 8});
      const Tensor y = expression(parts, parts.linear(x, 8));
      const Tensor output = sum(tanh(y) * random_normal(y.shape()).to(device));
      const Tensors first = gradients(output, {x, parts.leaves[1]});
      return std::tuple(sum(pow(first[0], 2)) + mean(pow(first[1], 2)), output, first);
    };
    Parts plain{device};
    const auto [unused, output, first] = penalty_of(plain);
    backward(output);
    for (const size_t i : {0, 1})
      EXPECT_TRUE(is_close_overall(first[i].values(), grad(plain.leaves[i]).values(), 1e-4));

    Parts exact{device};
    backward(std::get<0>(penalty_of(exact)));
    for (size_t i = 0; i < exact.leaves.size(); ++i) {
      const Tensor gradient = grad(exact.leaves[i]);
      const float size = sqrt(sum(gradient * gradient)).item();
      // A step may cross a kink, where the penalty jumps; of several, one does not.
      double error = kInf;
      for (const float step : {1e-2F, 2e-3F, 5e-4F, 1e-4F}) {
        const auto penalty_at = [&](float distance) {
          Parts moved{device, {}, {{i, gradient * (size > 0 ? distance / size : 0)}}};
          return static_cast<double>(std::get<0>(penalty_of(moved)).item());
        };
        error = std::min(error, std::abs((penalty_at(step) - penalty_at(-step)) / (2 * step) - size));
      }
      EXPECT_LE(error, 0.02 * size + 0.01) << "leaf " << i << " of size " << size;
    }

    Parts halves{device};
    const PrecisionScope precision(Precision::kFp16);
    backward(std::get<0>(penalty_of(halves)));
    EXPECT_TRUE(is_close_overall(grad(halves.leaves[1]).values(), grad(exact.leaves[1]).values(), 0.05));
  }
}

TEST_P(SecondDerivatives, AThirdOneToo) {
  const Tensor x = require_grad(Tensor::full({}, 2, DType::kFloat32, device));
  Tensor y = pow(x, 4);
  for (const float expected : {32, 48, 48}) EXPECT_FLOAT_EQ((y = gradients(y, {x})[0]).item(), expected);
  EXPECT_EQ(grad(x).item(), 0);
}

TEST_P(SecondDerivatives, AnOpThatHasNoneIsNamed) {
  const Tensor q = require_grad(random_normal({1, 1, 4, 8}).to(device));
  const Tensor output = sum(pow(attention(q, q, q), 2));
  const Tensor first = gradients(output, {q})[0];
  EXPECT_TRUE(refuses([&] { backward(sum(first * first)); }, {"attention", "twice"}));
  EXPECT_TRUE(refuses([&] { gradients(sum(q), {require_grad(q.detach())}); }, {"does not depend on input 0"}));
}

TEST(SecondDerivativesOnAPlannedGpu, TheFusedEntriesHaveThemToo) {
  if (!kWithCuda) GTEST_SKIP() << "this build has no CUDA";
  const PrecisionScope precision(Precision::kFp16);
  const ExecutionScope execution({.recompute_above = 0, .recompute_from = 0});
  Parts parts{Device::planned("h100")};
  const Tensor x = parts.leaf({16, 64, 64, 64});
  const Tensor pooled = max_pool2d(relu(parts.batch_norm(parts.conv(x))), {3, 2, 1});
  const Tensor narrow = parts.depthwise(silu(parts.batch_norm(pooled)), 3, 1);
  const Tensor wide = parts.batch_norm(conv2d(narrow, parts.leaf({128, 1, 1, 64}), {2}));
  EXPECT_NO_THROW(backward(sum(pow(gradients(sum(wide * wide), {x})[0], 2))));
}

}  // namespace
}  // namespace mezzo
