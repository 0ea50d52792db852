// Values that overflow between two fused ops, where a kernel that kept them in FP32 would see nothing.

#include <cmath>

#include "mezzo/framework/runtime/overflow_flag.h"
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
