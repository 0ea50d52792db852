#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Attention);

// A third of it is hidden, and so is all of its first row, if it has several.
Tensor random_mask(const Shape& shape) {
  std::vector<float> values = random_normal(shape).to(DType::kBFloat16).values();
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (i % 3 == 1 || (i < shape.back() && shape.size() > 1)) values[i] = i % 2 == 0 ? -1e9F : -kInf;
  }
  return Tensor::from_values(values, shape);
}

TEST_P(Attention, MatchesTheReference) {
  const Tensors inputs = {random_normal({2, 2, 5, 6}), random_normal({2, 2, 7, 6}), random_normal({2, 2, 7, 6})};
  for (const auto& [mask, causal] : {std::pair{Tensor(), false},
                                     {Tensor(), true},
                                     {random_mask({2, 1, 1, 7}), false},
                                     {random_mask({5, 7}), true},
                                     {random_mask({7}), true}}) {
    const reference::Array exact_mask(mask.defined() ? mask : Tensor::zeros({}));
    const AttentionOptions options{mask, causal};
    check_op({inputs,
              [&](const Tensors& x) {
                return attention(x[0], x[1], x[2],
                                 {options.mask.defined() ? options.mask.to(x[0].device()) : Tensor(), options.causal});
              },
              [&](const Arrays& x) { return reference::attention(x[0], x[1], x[2], exact_mask, options.causal); }},
             device);
  }
}

TEST_P(Attention, ALearnedMaskGetsItsGradient) {
  check_op(
      {{random_normal({2, 1, 3, 4}), random_normal({2, 1, 5, 4}), random_normal({2, 1, 5, 4}), random_normal({3, 5})},
       [](const Tensors& x) { return attention(x[0], x[1], x[2], {x[3]}); },
       [](const Arrays& x) { return reference::attention(x[0], x[1], x[2], x[3], false); }},
      device);
  check_op({{random_normal({2, 3, 5}), random_normal({3, 5})},
            [](const Tensors& x) { return masked_softmax(x[0], x[1]); },
            [](const Arrays& x) { return reference::softmax(reference::zip(x[0], x[1], std::plus())); }},
           device);
}

// With the identity as values, the output shows which weights were dropped.
TEST_P(Attention, DropoutUsesOneMaskBothWays) {
  constexpr int64_t kLength = 64;
  std::vector<float> diagonal(kLength * kLength);
  for (size_t i = 0; i < diagonal.size(); i += kLength + 1) diagonal[i] = 1;
  const Shape shape{2, 2, kLength, kLength};
  const Tensor identity = expand(Tensor::from_values(diagonal, {kLength, kLength}, DType::kFloat16, device), shape);
  const auto draw = [&] { return random_normal(shape).to(DType::kFloat16).to(device); };
  const Tensors given = {draw(), draw(), identity};
  const Tensor seed = draw();
  Tensors x;
  Tensors exact;
  for (const Tensor& input : given) {
    x.push_back(require_grad(input.clone()));
    exact.push_back(require_grad(input.to(DType::kFloat32)));
  }
  const Tensor y = attention(x[0], x[1], x[2], {.dropout = 0.25F});
  backward(y, seed);
  const Tensor kept = y.detach() > 0;
  EXPECT_NEAR(mean(kept).item(), 0.75, 0.02);
  const Tensor expected = matmul(softmax(matmul(exact[0], transpose(exact[1], 2, 3)) / 8) * kept / 0.75F, exact[2]);
  backward(expected, seed.to(DType::kFloat32));
  const double tolerance = tolerance_of(Precision::kFp16);
  EXPECT_TRUE(is_close_overall(y.values(), expected.values(), tolerance));
  for (size_t i = 0; i < x.size(); ++i)
    EXPECT_TRUE(is_close_overall(grad(x[i]).values(), grad(exact[i]).values(), tolerance)) << i;
  EXPECT_NE((attention(given[0], given[1], identity, {.dropout = 0.25F}) > 0).values(), kept.values());
}

using AttentionOnGpu = OnGpu;

// Lengths of several tiles, where a whole tile can be hidden. Heads of 64 have kernels of their own.
TEST_F(AttentionOnGpu, RunsFusedAtEveryLengthAndMatchesThePlainSteps) {
  for (const auto [length, width, masked, causal] : {std::tuple{197, 64, false, false},
                                                     {3, 64, false, false},
                                                     {64, 64, false, false},
                                                     {257, 64, false, false},
                                                     {700, 64, false, true},
                                                     {777, 64, false, false},
                                                     {65, 64, false, true},
                                                     {301, 64, true, false},
                                                     {301, 64, true, true},
                                                     {197, 32, false, true},
                                                     {301, 32, true, false}}) {
    SCOPED_TRACE(testing::Message() << length << " of " << width << (causal ? ", causal" : ""));
    // The first sample is padded on the left, and the last throughout.
    std::vector<float> padding = random_normal({3L * length}).values();
    std::fill_n(padding.begin(), length * 2 / 3, -kInf);
    std::fill_n(padding.end() - length, length, -1e9F);
    const AttentionOptions options{
        masked ? Tensor::from_values(padding, {3, 1, 1, length}, DType::kFloat32, device) : Tensor(), causal};
    const auto run = [&, shape = Shape{3, 2, length, width}](bool fuse, bool deterministic) {
      const ExecutionScope execution({deterministic, fuse});
      manual_seed(4);
      Tensors x;
      for (int i = 0; i < 4; ++i) x.push_back(require_grad(random_normal(shape).to(DType::kFloat16).to(device)));
      const Tensor y = attention(x[0], x[1], x[2], options);
      backward(y, x[3]);
      return std::vector{y.values(), grad(x[0]).values(), grad(x[1]).values(), grad(x[2]).values()};
    };
    const size_t earlier = kernel_choices().size();
    const auto fused = run(true, false);
    // Neither cuDNN nor a plain product is asked where Mezzo's kernels run.
    if (width == 64 && length < 768 && describe_gpu(device).capability == 90) {
      EXPECT_EQ(kernel_choices().size(), earlier);
    } else {
      EXPECT_EQ(kernel_choices().at(earlier).kernel, "cuDNN's fused attention") << kernel_choices().at(earlier).reason;
    }
    const auto plain = run(false, false);
    for (size_t i = 0; i < fused.size(); ++i)
      EXPECT_TRUE(is_close_overall(fused[i], plain[i], tolerance_of(Precision::kFp16))) << i;
    if (masked) {
      EXPECT_TRUE(run(true, true) == run(true, true));
    }
  }
}

TEST_F(AttentionOnGpu, KeysOfAnotherLengthAndLargeScores) {
  for (const auto [queries, keys, deviation, causal] : {std::tuple{50, 130, 1.0F, false},
                                                        {130, 17, 1.0F, false},
                                                        {50, 200, 1.0F, true},
                                                        {200, 70, 1.0F, true},
                                                        {20, 20, 9000.0F, false}}) {
    for (const Precision precision : supported(device, {Precision::kFp16, Precision::kBf16})) {
      const auto run = [&](Device on) {
        manual_seed(4);
        const auto draw = [&](int64_t length, float size) {
          return require_grad(random_normal({2, 3, length, 64}, size).to(storage_type(precision)).to(on));
        };
        const Tensors x = {draw(queries, deviation), draw(keys, deviation), draw(keys, 1), draw(queries, 1)};
        const Tensor y = attention(x[0], x[1], x[2], {.causal = causal});
        backward(y, x[3]);
        return std::vector{y.values(), grad(x[2]).values(), grad(x[0]).values(), grad(x[1]).values()};
      };
      const auto actual = run(device);
      const auto expected = run(Device::cpu());
      // Where one key takes all the weight, the last two are rounding errors around 0. With such scores cuDNN's
      // backward is wrong altogether, which docs/numerics.md lists as a limit.
      const size_t compared = deviation == 1 ? 4 : describe_gpu(device).capability == 90 ? 2 : 1;
      for (size_t i = 0; i < compared; ++i)
        EXPECT_TRUE(is_close_overall(actual[i], expected[i], tolerance_of(precision))) << queries << ", " << i;
    }
  }
}

TEST(AttentionErrors, NameTheShapes) {
  const Tensor x = Tensor::zeros({1, 2, 3, 4});
  EXPECT_TRUE(refuses([&] { attention(x, x, Tensor::zeros({1, 2, 3, 5})); }, {"attention", "[1, 2, 3, 5]"}));
  EXPECT_TRUE(refuses([&] { attention(x, x, x, {Tensor::zeros({4})}); }, {"attention", "[4]", "[1, 2, 3, 3]"}));
  EXPECT_TRUE(refuses([&] { attention(x, x, x, {Tensor::from_labels({0, 0, 1})}); }, {"attention", "int32"}));
}

}  // namespace
}  // namespace mezzo
