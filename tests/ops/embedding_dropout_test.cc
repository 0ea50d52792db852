#include <set>

#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(EmbeddingOp);
MEZZO_DEVICE_SUITE(DropoutOp);

TEST_P(EmbeddingOp, MatchesTheReference) {
  std::vector<int32_t> ids(70);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int32_t>(i * i % 11);
  for (const bool deterministic : {false, true}) {
    const ExecutionScope execution({deterministic});
    check_op(
        {{random_normal({11, 37})},
         [&](const Tensors& x) { return embedding(reshape(Tensor::from_labels(ids, x[0].device()), {2, 35}), x[0]); },
         [&](const Arrays& x) {
           return reference::tabulate({70, 37}, [&](const Shape& at) { return x[0].at({ids[at[0]], at[1]}); });
         }},
        device);
  }
}

// Each of the gradient's readers: the step itself, the totals, and an op.
TEST_P(EmbeddingOp, ASparseGradientTrainsAsADenseOne) {
  const auto weights_after = [&](bool is_sparse, int batches, bool is_tied, bool is_scaled) {
    const ExecutionScope execution({.deterministic = true, .recompute_from = is_sparse ? 0 : 1 << 20});
    manual_seed(2);
    Embedding model(97, 24);
    model.to(device, Precision::kFp16);
    AdamW optimizer(model, {.lr = 0.1F, .loss_scale = LossScaleOptions::fixed(8)});
    for (int32_t batch = 0; batch < 3 * batches; ++batch) {
      const Tensor ids = Tensor::from_labels({96, batch, 40, batch, 0, 96, 7 * batch}, device);
      optimizer.backward(model.call([&] {
        const Tensor rows = embedding(ids, is_scaled ? model.weight * 2 : model.weight);
        return is_tied ? cross_entropy(linear(rows, model.weight), ids) : mean(sin(rows));
      }));
      if ((batch + 1) % batches == 0) optimizer.step();
    }
    EXPECT_EQ(optimizer.status().updates(), 3);
    return model.weight.values();
  };
  for (int kind = 0; kind < 8; ++kind) {
    const auto run = [&](bool is_sparse) {
      return weights_after(is_sparse, 1 + kind % 2, kind / 2 % 2 == 1, kind >= 4);
    };
    EXPECT_EQ(run(true), run(false)) << kind;
  }
}

TEST_P(EmbeddingOp, AnIdThatIsNoRowIsBlamedOnTheInput) {
  Sequential model(Embedding(3, 2));
  model.to(device);
  for (const int32_t id : {3, -1}) {
    const auto blame = find_blame(model, [&] { return sum(model(Tensor::from_labels({0, id}, device))); });
    ASSERT_TRUE(blame);
    EXPECT_EQ(blame->cause, Cause::kBadInput);
    EXPECT_EQ(blame->op, "embedding");
  }
}

TEST_P(DropoutOp, DropsItsShareAndSendsTheGradientThroughTheSameMask) {
  const Tensor x = require_grad(Tensor::full({100'003}, 3, DType::kFloat16, device));
  const Tensor y = dropout(x, 0.25F);
  backward(sum(y));
  const std::vector<float> values = y.values();
  EXPECT_NEAR(std::ranges::count(values, 0), 25'000, 600);
  EXPECT_EQ(std::ranges::count(values, 0) + std::ranges::count(values, 4), x.numel());
  EXPECT_TRUE(is_close(grad(x), y / 3, tolerance_of(Precision::kFp16)));
  EXPECT_TRUE(has_values(dropout(Tensor::full({2}, 3, DType::kFloat16, device), 1), {0, 0}));
  EXPECT_TRUE(refuses([&] { dropout(x, kNan); }, {"dropout", "probability"}));
}

TEST_P(DropoutOp, NeighboursAreDrawnApartAndARareDropKeepsItsRate) {
  constexpr int64_t kCount = 1 << 21;
  manual_seed(3);
  const Tensor ones = Tensor::full({kCount}, 1, DType::kFloat16, device);
  const std::vector<float> values = dropout(ones, 0.5F).values();
  std::array<int, 32> patterns{};
  for (int64_t i = 0; i + 8 <= kCount; i += 8) {
    int pattern = 0;
    for (int64_t k = i; k < i + 5; ++k) pattern = 2 * pattern + (values[k] == 0 ? 1 : 0);
    ++patterns[pattern];
  }
  for (const int count : patterns) EXPECT_NEAR(count, 8192, 400);
  int64_t dropped = 0;
  for (int i = 0; i < 8; ++i) dropped += std::ranges::count(dropout(ones, 0x1p-18F).values(), 0);
  EXPECT_NEAR(dropped, 64, 30);
}

TEST_P(DropoutOp, DrawsAfreshAtEachReplayAndAlikeOnEveryDevice) {
  const auto masks_on = [](Device where, uint64_t seed) {
    manual_seed(seed);
    const Tensor ones = Tensor::full({64}, 1, DType::kFloat32, where);
    Tensor mask;
    CapturedStep step(where, [&] { mask = dropout(ones, 0.5F); });
    std::set<std::vector<float>> masks;
    for (int run = 0; run < 5; ++run) {
      step();
      masks.insert(mask.values());
    }
    return masks;
  };
  EXPECT_EQ(masks_on(device, 1).size(), 5);
  EXPECT_EQ(masks_on(device, 1), masks_on(Device::cpu(), 1));
  EXPECT_NE(masks_on(device, 1), masks_on(device, 2));
}

}  // namespace
}  // namespace mezzo
