#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/tensor/draws.h"
#include "mezzo/ops/dropout/weight_drop.h"
#include "mezzo/tests/support/parts.h"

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

TEST_P(Attention, PositionsHideWhatTheirMaskWould) {
  constexpr int64_t kLength = 150;
  std::vector<int64_t> positions;
  std::vector<float> hidden;
  for (const int64_t length : {1, 70, 3, 76, 130, 20}) {
    for (int64_t position = 0; position < length; ++position) {
      const int64_t first = std::ssize(positions) % kLength - position;
      for (int64_t key = 0; key < kLength; ++key) hidden.push_back(key < first ? -kInf : 0);
      positions.push_back(position);
    }
  }
  const Tensor mask = Tensor::from_values(hidden, {2, 1, kLength, kLength}, DType::kFloat32, device);
  const Tensor places = Tensor::from_integers(positions, {2, kLength}, DType::kInt64, device);
  const Tensor bias = random_normal({kLength}).to(device);
  for (const auto& [width, with_bias] : {std::pair{16, false}, {16, true}, {128, false}}) {
    const Tensors given = {random_normal({2, 2, kLength, width}), random_normal({2, 1, kLength, width}),
                           random_normal({2, 1, kLength, width})};
    const auto results = [&](const AttentionOptions& options) {
      Tensors x;
      for (const Tensor& each : given) x.push_back(require_grad(each.to(DType::kFloat16).to(device)));
      const Tensor y = attention(x[0], x[1], x[2], options);
      backward(y, x[0].detach());
      return Tensors{y, grad(x[0]), grad(x[1]), grad(x[2])};
    };
    const Tensors actual = results({.mask = with_bias ? bias : Tensor(), .causal = true, .positions = places});
    const Tensors expected = results({with_bias ? mask + bias : mask, true});
    for (size_t i = 0; i < actual.size(); ++i)
      EXPECT_TRUE(is_close(actual[i], expected[i], tolerance_of(Precision::kFp16))) << width << " " << i;
  }
  const Tensor x = Tensor::zeros({2, 1, 3, 4}, DType::kFloat32, device);
  EXPECT_TRUE(refuses([&] { attention(x, x, x, {.causal = true, .positions = places}); }, {"integers [2, 3]"}));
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

// No two weights that lie side by side, one above the other or in neighbouring heads share their fate.
TEST_P(Attention, DropoutDrawsAreIndependent) {
  const Tensor factors = Tensor::empty({1, 8, 256, 256}, DType::kFloat32, device);
  const Tensor key = next_draw_key(device);
  dispatch(device, [&](auto backend) { weight_drop_factors(backend, key, 0.5F, factors); });
  const Tensor signs = factors - 1;
  EXPECT_NEAR(mean(signs).item(), 0, 0.007);
  for (const auto [axis, by] :
       {std::pair{1, 1}, {2, 1}, {2, 2}, {2, 8}, {3, 1}, {3, 2}, {3, 3}, {3, 5}, {3, 8}, {3, 64}})
    EXPECT_NEAR(mean(slice(signs, axis, by, signs.size(axis)) * slice(signs, axis, 0, -by)).item(), 0, 0.007)
        << axis << ", " << by;
  const Tensor pairs = slice(signs, 2, 8, 256) * slice(signs, 2, 0, -8);
  EXPECT_NEAR(mean(slice(pairs, 3, 8, 256) * slice(pairs, 3, 0, -8)).item(), 0, 0.007);
}

TEST_P(Attention, GroupedHeadsAndAMaskAlignedToTheLastKey) {
  for (const auto [queries, keys] : {std::pair{3L, 7L}, {5L, 2L}}) {
    std::vector<float> later(queries * keys);
    for (int64_t i = 0; i < queries * keys; ++i) later[i] = i % keys > i / keys + keys - queries ? -kInf : 0;
    const reference::Array mask(Tensor::from_values(later, {queries, keys}));
    const auto repeated = [](const reference::Array& x) {
      reference::Array all({x.shape[0], 6, x.shape[2], x.shape[3]});
      const int64_t head = x.shape[2] * x.shape[3];
      for (int64_t i = 0; i < std::ssize(all.values); ++i) all.values[i] = x.values[i / head / 3 * head + i % head];
      return all;
    };
    check_op({{random_normal({2, 6, queries, 4}), random_normal({2, 2, keys, 4}), random_normal({2, 2, keys, 4})},
              [](const Tensors& x) { return attention(x[0], x[1], x[2], {.causal = true, .lower_right = true}); },
              [&](const Arrays& x) { return reference::attention(x[0], repeated(x[1]), repeated(x[2]), mask, false); }},
             device);
  }
}

struct AttentionCase {
  int64_t queries;
  int64_t keys;
  int64_t width;
  Shape bias;  // with a first size of 2, it is repeated over the batch of 6
  int64_t shared_heads = 4;
  AttentionOptions options;
};

// As users write them: from projections, with expand() for shared heads and for a bias of each window.
std::vector<std::vector<float>> outcome_of(const AttentionCase& given, Device device, Precision precision, bool fuse) {
  const ExecutionScope execution({.fuse = fuse});
  const PrecisionScope scope(precision);
  manual_seed(6);
  Parts parts{device};
  const auto heads = [&](int64_t length, int64_t count) {
    const Tensor projected = linear(parts.leaf({6, length, 16}), parts.leaf({count * given.width, 16}, 0.25F));
    const Tensor x = transpose(reshape(projected, {6, length, count, given.width}), 1, 2);
    const Shape apart = {6, count, 4 / count, length, given.width};
    return reshape(expand(reshape(x, {6, count, 1, length, given.width}), apart), {6, 4, length, given.width});
  };
  const Tensors x = {heads(given.queries, 4), heads(given.keys, given.shared_heads),
                     heads(given.keys, given.shared_heads)};
  AttentionOptions options = given.options;
  if (const Shape& bias = given.bias; !bias.empty()) {
    options.mask = parts.leaf(bias);
    if (bias[0] == 2)
      options.mask = reshape(expand(options.mask, {3, 2, bias[1], bias[2], bias[3]}), {6, bias[1], bias[2], bias[3]});
  }
  const Tensor y = attention(x[0], x[1], x[2], options);
  backward(y, random_normal(y.shape()).to(y.dtype()).to(device));
  std::vector<std::vector<float>> all = parts.gradients();
  all.push_back(y.values());
  return all;
}

TEST_P(Attention, EveryFeatureFusedMatchesThePlainSteps) {
  const AttentionOptions cached{.causal = true, .lower_right = true};
  const std::vector<AttentionCase> cases = {{49, 49, 32, {2, 4, 49, 49}},
                                            {49, 49, 32, {1, 4, 49, 49}, 2, {.dropout = 0.2F}},
                                            {17, 64, 56, {6, 1, 1, 64}, 1, cached},
                                            {40, 9, 20, {}, 4, cached},
                                            {150, 150, 64, {1, 4, 150, 150}, 2, {.causal = true}},
                                            {70, 131, 32, {2, 1, 70, 131}, 4, {.dropout = 0.1F}},
                                            {130, 130, 64, {}, 1, {.causal = true, .dropout = 0.1F}},
                                            {70, 200, 64, {}, 2, cached},
                                            {200, 70, 64, {}, 4, cached},
                                            {70, 200, 128, {}, 2, cached},
                                            {192, 192, 128, {1, 1, 192, 192}, 2},
                                            {100, 100, 80, {}, 4, {.dropout = 0.1F}}};
  for (const AttentionCase& given : cases) {
    // Elsewhere these may run on cuDNN, which draws other masks.
    if (given.options.dropout > 0 && device.is_cuda() && describe_gpu(device).capability != 90) continue;
    for (const Precision precision :
         device.is_cuda() ? supported(device, {Precision::kFp16, Precision::kBf16}) : std::vector{Precision::kFp16}) {
      SCOPED_TRACE(testing::Message() << "case " << &given - cases.data() << " in " << name_of(precision));
      const auto fused = outcome_of(given, device, precision, true);
      const auto plain = outcome_of(given, device, precision, false);
      for (size_t i = 0; i < fused.size(); ++i)
        EXPECT_TRUE(is_close_overall(fused[i], plain[i], tolerance_of(precision))) << i;
    }
  }
}

TEST_P(Attention, WrittenOutItRunsAsTheOp) {
  // The last row is low throughout, and so gets weights.
  std::vector<float> later(70L * 70);
  for (int i = 0; i < 70 * 70; ++i) later[i] = i % 70 > i / 70 ? -kInf : i / 70 == 69 ? -2e4F : 0;
  const Tensor causal = Tensor::from_values(later, {70, 70}, DType::kFloat32, device);
  using Scores = std::function<Tensor(Parts&, const Tensor& q, const Tensor& k)>;
  const auto dots = [](const Tensor& q, const Tensor& k) { return matmul(q, transpose(k, -1, -2)); };
  const std::vector<std::pair<Shape, Scores>> forms = {
      {{2, 3, 70, 16}, [&](Parts&, const Tensor& q, const Tensor& k) { return dots(q * 0.25F, k); }},
      {{2, 3, 70, 16}, [&](Parts&, const Tensor& q, const Tensor& k) { return dots(q, k) / 4 + causal; }},
      {{2, 3, 20, 16},
       [&](Parts& parts, const Tensor& q, const Tensor& k) { return parts.leaf({3, 1, 20}) + dots(q, k) * 0.25F; }},
      {{4, 3, 20, 16},
       [&](Parts& parts, const Tensor& q, const Tensor& k) {
         const Tensor biased = dots(q / 4, k) * parts.leaf({3, 1, 1}) + parts.leaf({1, 3, 20, 20});
         return reshape(reshape(biased, {2, 2, 3, 20, 20}) + parts.leaf({2, 1, 20, 20}), biased.shape());
       }},
      {{2, 3, 70, 16},
       [&](Parts&, const Tensor& q, const Tensor& k) { return where(causal > -kInf, dots(q, k) / 4, -kInf); }},
      {{2, 3, 20, 16},
       [&](Parts& parts, const Tensor& q, const Tensor& k) {
         const Tensor lengths = Tensor::from_integers({20, 7}, {2, 1, 1, 1}, DType::kInt64, device);
         return where(arange(0, 20, 1, device) < lengths, dots(q, k) / 4 + parts.leaf({3, 1, 20}), -kInf);
       }},
      {{4, 20, 16}, [&](Parts& parts, const Tensor& q, const Tensor& k) {
         return cast(dots(q, k), DType::kFloat32) / 4 + parts.leaf({4, 1, 20});
       }}};
  for (size_t form = 0; form < 2 * forms.size(); ++form) {
    const auto& [shape, scores] = forms[form / 2];
    const auto run = [&](bool fuse) {
      const ExecutionScope execution({.fuse = fuse});
      const PrecisionScope precision(Precision::kFp16);
      const OverflowScope overflows(device);
      manual_seed(3);
      Parts parts{device};
      const Tensors x = {parts.linear(parts.leaf(shape), 16), parts.linear(parts.leaf(shape), 16), parts.leaf(shape)};
      const Tensor weights = softmax(scores(parts, x[0], x[1]));
      const Tensor y = matmul(dropout(weights, form % 2 == 0 ? 0 : 0.25F), x[2]);
      backward(y, x[2].to(y.dtype()));
      EXPECT_EQ(node_of(weights) != nullptr, fuse);
      EXPECT_FALSE(overflows.reader()());
      return std::vector{y.values(), weights.values(), grad(parts.leaves[0]).values(), grad(parts.leaves[3]).values(),
                         parts.gradients().back()};
    };
    const auto fused = run(true);
    const auto plain = run(false);
    for (size_t i = 0; i < fused.size(); ++i)
      EXPECT_TRUE(is_close_overall(fused[i], plain[i], tolerance_of(Precision::kFp16)))
          << "form " << form << ", tensor " << i;
  }
}

using AttentionOnGpu = OnGpu;

TEST_F(AttentionOnGpu, VeryLowScoresUnderAMaskHaveFiniteGradients) {
  for (const auto [length, width] : {std::pair{64, 32}, {192, 64}, {192, 128}, {192, 256}}) {
    const auto run = [&](bool fuse) {
      const ExecutionScope execution({.fuse = fuse});
      manual_seed(2);
      const Tensor x = require_grad(random_normal({2, 2, length, width}).to(DType::kFloat16).to(device));
      backward(attention(x, x, x, {Tensor::full({length, length}, -120, DType::kFloat32, device)}), x);
      return grad(x).values();
    };
    EXPECT_TRUE(is_close_overall(run(true), run(false), tolerance_of(Precision::kFp16))) << length << " of " << width;
  }
}

// Equal samples have equal results, in a batch that no grid's last axis takes.
// With enough blocks, one adds up the gradients from two or four of the heads that share its keys.
TEST_F(AttentionOnGpu, ManyGroupedHeads) {
  for (const auto [width, causal, has_documents] :
       {std::tuple{16, false, false}, {16, true, false}, {16, true, true}, {72, true, true}}) {
    constexpr int64_t kBatch = 61;
    constexpr int64_t kLength = 265;
    std::vector<int64_t> positions(kBatch * kLength);
    for (int64_t i = 0; i < kBatch * kLength; ++i) positions[i] = i % kLength % (40 + 3 * (i / kLength));
    const Tensor places = Tensor::from_integers(positions, {kBatch, kLength}, DType::kInt64, device);
    const auto run = [&](bool fuse) {
      const ExecutionScope execution({.fuse = fuse});
      manual_seed(4);
      Tensors x;
      for (const int64_t heads : {8, 2, 2})
        x.push_back(require_grad(random_normal({kBatch, heads, kLength, width}).to(DType::kFloat16).to(device)));
      const Tensor y = attention(x[0], x[1], x[2], {.causal = causal, .positions = has_documents ? places : Tensor()});
      backward(y, x[0].detach());
      return std::vector{y.values(), grad(x[0]).values(), grad(x[1]).values(), grad(x[2]).values()};
    };
    const auto fused = run(true);
    const auto plain = run(false);
    for (size_t i = 0; i < fused.size(); ++i)
      EXPECT_TRUE(is_close_overall(fused[i], plain[i], tolerance_of(Precision::kFp16))) << width << " " << i;
  }
}

TEST_F(AttentionOnGpu, MoreThan65535Windows) {
  for (const int64_t keys : {4, 65}) {
    const auto run = [&](int64_t batch) {
      manual_seed(2);
      const auto draw = [&](int64_t length) {
        return require_grad(
            expand(random_normal({1, 1, length, 8}).to(DType::kFloat16).to(device), {batch, 1, length, 8}));
      };
      const Tensors x = {draw(4), draw(keys), draw(keys)};
      const Tensor y = attention(x[0], x[1], x[2]);
      backward(y, x[0]);
      return concatenate({select(y, 0, -1), select(grad(x[0]), 0, -1), select(grad(x[1]), 0, -1)}, 1).values();
    };
    EXPECT_TRUE(is_close_overall(run(70'000), run(1), tolerance_of(Precision::kFp16))) << keys;
  }
}

TEST_F(AttentionOnGpu, NoFeatureStoresTheScores) {
  if (describe_gpu(device).capability != 90) GTEST_SKIP() << "cuDNN's deterministic backward pass stores them";
  constexpr int64_t kLength = 4096;
  for (const int64_t width : {32, 128}) {
    const ExecutionScope execution({.deterministic = true});
    const Tensor x = require_grad(random_normal({2, 4, kLength, width}).to(DType::kFloat16).to(device));
    reset_peak_memory(device);
    const int64_t before = memory_use(device).current;
    backward(attention(x, slice(x, 1, 0, 2), slice(x, 1, 2, 4), {.causal = true, .dropout = 0.1F}), x);
    EXPECT_LT(memory_use(device).peak - before, 12 * x.bytes()) << width;
  }
}

// Lengths of several tiles, where a whole tile can be hidden.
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
    if (const int capability = describe_gpu(device).capability;
        (length < 768 && capability == 90) || (length <= 64 && capability >= 80)) {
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

// A kernel keeps a row's old maximum for as long as the later weights fit.
TEST_F(AttentionOnGpu, ScoresThatRiseFromKeyToKey) {
  constexpr int64_t kLength = 400;
  for (const auto [width, dropout] : {std::pair{64, 0.0F}, {128, 0.0F}, {64, 0.99F}}) {
    if (dropout > 0 && describe_gpu(device).capability != 90) GTEST_SKIP() << "needs capability 9.0";
    // For each head, by how much over 64 keys.
    const Tensor rises = Tensor::from_values({1, 3, 4.5, 6, 12, 100, -5}, {1, 7, 1, 1});
    const Tensor first_column = arange(0, width) < 1;
    const Tensor keys = reshape(arange(0, kLength), {kLength, 1}) * rises / 64 * first_column;
    const Tensor queries = (sin(reshape(arange(0, 7 * kLength), {1, 7, kLength, 1})) * 0.25F + 1) * first_column;
    const auto run = [&](bool fuse) {
      const ExecutionScope execution({.deterministic = true, .fuse = fuse});
      manual_seed(4);
      const auto leaf = [&](const Tensor& x) { return require_grad(x.to(DType::kFloat16).to(device)); };
      const Tensors x = {leaf(queries), leaf(keys), leaf(random_normal(keys.shape())),
                         leaf(random_normal(keys.shape()))};
      const Tensor y = attention(x[0], x[1], x[2], {.causal = true, .scale = 1, .dropout = dropout});
      backward(y, x[3]);
      return std::vector{y.values(), grad(x[2]).values(), grad(x[1]).values()};
    };
    const auto actual = run(true);
    const auto expected = run(false);
    for (size_t i = 0; i < actual.size(); ++i)
      EXPECT_TRUE(is_close_overall(actual[i], expected[i], tolerance_of(Precision::kFp16))) << width << ", " << i;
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
