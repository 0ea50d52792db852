#include <cmath>

#include "mezzo/tests/support/on_device_and_path.h"

namespace mezzo {
namespace {

MEZZO_PATH_SUITE(SequenceCase);

TEST_P(SequenceCase, RowNormalisation) {
  const Tensor row = filled({1, 4096}, 300, DType::kFloat16);
  EXPECT_TRUE(has_values(result_of([&] { return l2_normalize(row); }), std::vector(4096, 1.0F / 64)));
  EXPECT_TRUE(has_values(result_of([&] { return rms_norm(row); }), std::vector(4096, 1.0F)));
}

TEST_P(SequenceCase, NoSumOfSquaresOverflows) {
  for (const auto& [large, dtype] :
       {std::pair{60'000.0F, DType::kFloat16}, {0x1p127F, DType::kBFloat16}, {0x1p70F, DType::kFloat32}}) {
    const Tensor x = require_grad(Tensor::from_values({large, -large, -large, large}, {4}, dtype, device));
    EXPECT_TRUE(has_values(result_of([&] { return layer_norm(x); }), {1, -1, -1, 1}));
    EXPECT_TRUE(has_values(result_of([&] { return rms_norm(x); }), {1, -1, -1, 1}));
    EXPECT_TRUE(has_values(result_of([&] { return l2_normalize(x); }), {0.5, -0.5, -0.5, 0.5}));
    backward(rms_norm(x), Tensor::full({4}, large, dtype, device));
    EXPECT_TRUE(is_close(grad(x).values(), {1, 1, 1, 1}, 1e-6));
    // A GPU holds rows of whole packs in registers, and measures neighbouring rows in step.
    const Tensor small = Tensor::from_values({1, -1, -1, 1}, {4}, dtype, device);
    const Tensor rows = reshape(concatenate({small, small, x.detach(), x.detach()}, 0), {2, 8});
    EXPECT_TRUE(has_values(result_of([&] { return slice(rms_norm(rows), 0, 1, 2); }), {1, -1, -1, 1, 1, -1, -1, 1}));
  }
}

TEST_P(SequenceCase, LayerNormCancellationAndSmallEpsilon) {
  const Tensor close = reshape(expand(half({4096, 4100}, {2}), {32'768, 2}), {-1});
  EXPECT_TRUE(has_values(slice(result_of([&] { return layer_norm(close); }), 0, 0, 2), {-1, 1}));
  const Tensor shift = filled({999}, 0.5);
  for (const Tensor& constant : {filled({999}, 33.3F), filled({999}, 3e38F)})
    EXPECT_TRUE(has_values(result_of([&] { return layer_norm(constant, {}, shift, 1e-12F); }), shift.values()));
  for (const float value : {33.3F, 3e38F}) {
    const Tensor packed = filled({1000}, value);
    EXPECT_TRUE(has_values(layer_norm(packed, {}, {}, 1e-12F), std::vector<float>(1000)));
  }
}

// The scores are 2 * 256 * 256 * 8, far beyond FP16, and differ by thousands.
TEST_P(SequenceCase, AttentionScoresStayInFp32AndAMaskedRowIsZeros) {
  const Tensor queries = require_grad(filled({1, 1, 2, 64}, 256, DType::kFloat16));
  const Tensor keys = expand(half({256, 255, 254}, {3, 1}), {1, 1, 3, 64});
  const Tensor values = expand(half({1, 2, 3}, {3, 1}), {1, 1, 3, 64});
  const auto first_column = [&](const Tensor& mask) {
    return select(result_of([&] { return attention(queries, keys, values, {mask}); }), 3, 0);
  };
  EXPECT_TRUE(has_values(first_column({}), {1, 1}));
  for (const float masked : {-1e9F, -kInf, -1e4F}) {
    const Tensor mask = Tensor::from_values({masked, 0, 0, masked, masked, masked}, {2, 3}, DType::kFloat32, device);
    EXPECT_TRUE(has_values(first_column(mask), {2, 0}));
    backward(sum(attention(queries, keys, values, {mask})));
    EXPECT_TRUE(all_finite(grad(queries)));
  }
}

TEST_P(SequenceCase, AnLstmsCellAddsUpBeyondWhatFp16Could) {
  constexpr int64_t kSteps = 40;
  const Tensor x = filled({1, kSteps, 1}, 1, DType::kFloat16);
  const LstmWeights open_gates{filled({4, 1}, 100, DType::kFloat16), filled({4, 1}, 0, DType::kFloat16)};
  const Tensor cell = filled({1, 1}, 4096);
  EXPECT_EQ(result_of([&] { return lstm(x, open_gates, {{}, cell}).last.cell; }).item(), 4096 + kSteps);
}

TEST_P(SequenceCase, LossesAndAnEmbeddingsGradientAreFp32) {
  const Tensor logits = half({60'000, -60'000}, {2});
  const Tensor targets = half({0, 1}, {2});
  EXPECT_EQ(result_of([&] { return binary_cross_entropy_with_logits(logits, targets); }).item(), 60'000);
  EXPECT_FLOAT_EQ(result_of([&] { return mse_loss(logits, -logits); }).item(), 1.44e10F);
  const Tensor table = require_grad(filled({2, 1}, 1, DType::kFloat16));
  backward(sum(embedding(filled({70'000}, 1, DType::kInt32), table)));
  EXPECT_TRUE(has_values(grad(table), {0, 70'000}));
}

TEST_P(SequenceCase, HiddenNanAndInf) {
  const Tensor ones = filled({1, 1, 8, 8}, 1, DType::kFloat16);
  const LstmWeights weights{filled({32, 8}, 1, DType::kFloat16), filled({32, 8}, 1, DType::kFloat16)};
  const std::function<Tensor(const Tensor&)> ops[] = {
      [](const Tensor& x) { return layer_norm(x); },
      [](const Tensor& x) { return rms_norm(x); },
      [](const Tensor& x) { return l2_normalize(x); },
      [](const Tensor& x) { return dropout(x, 1); },
      [&](const Tensor& x) { return attention(x, ones, ones); },
      [&](const Tensor& x) { return attention(ones, x, ones); },
      [&](const Tensor& x) { return attention(ones, ones, x); },
      [&](const Tensor& x) { return lstm(reshape(x, {1, 8, 8}), weights).output; },
      [&](const Tensor& x) { return mse_loss(x, ones); },
      [&](const Tensor& x) { return binary_cross_entropy_with_logits(x, ones); }};
  for (const float bad : {kNan, kInf}) {
    std::vector<float> values(64, 0.5F);
    values[29] = bad;
    const Tensor x = half(values, ones.shape());
    for (const auto& op : ops)
      EXPECT_FALSE(std::isfinite(result_of([&] { return sum(op(x)); }).item())) << "op " << &op - ops << ", " << bad;
  }
}

}  // namespace
}  // namespace mezzo
