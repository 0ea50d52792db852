// Frozen and tied weights, and the handles that share memory.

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

MEZZO_PATH_SUITE(Frozen);
MEZZO_DEVICE_SUITE(Aliases);

TEST(FrozenOnAPlannedGpu, AWeightTakesTwoBytesAndNoPartInTheStep) {
  if (!kWithCuda) GTEST_SKIP() << "this build has no CUDA";
  constexpr int64_t kFrozen = 2L * 2048 * 2048;
  const Device device = Device::planned("h100");
  const Tensor ids = Tensor::zeros({4}, DType::kInt32, device);
  for (const bool freezes_late : {false, true}) {
    const int64_t before = memory_use(device).current;
    Sequential model(Sequential(Embedding(2048, 2048), Linear(2048, 2048), LayerNorm(2048)), Linear(2048, 1));
    model.to(device, Precision::kBf16);
    const auto bytes_each = [&] { return static_cast<double>(memory_use(device).current - before) / kFrozen; };
    sum(model(ids)).item();
    EXPECT_NEAR(bytes_each(), 2, 0.02);
    model.layer("0").freeze(!freezes_late);
    AdamW optimizer(model);
    const auto step = [&] {
      optimizer.backward(sum(model(ids)));
      optimizer.step();
    };
    step();
    model.layer("0").freeze();
    for (int i = 0; i < 2; ++i) step();
    EXPECT_NEAR(bytes_each(), 2, 0.02);
    EXPECT_LT(optimizer.moments()[0].numel(), 4096);
  }
}

TEST(TrainedOnAPlannedGpu, AWeightHasAnFp32GradientOnlyOnceSomethingIsAddedToIt) {
  if (!kWithCuda) GTEST_SKIP() << "this build has no CUDA";
  const Device device = Device::planned("h100");
  const Tensor x = Tensor::zeros({4, 2048}, DType::kFloat32, device);
  const int64_t before = memory_use(device).current;
  Linear model(2048, 2048);
  model.to(device, Precision::kBf16);
  AdamW optimizer(model);
  for (const int batches : {1, 1, 2}) {
    for (int i = 0; i < batches; ++i) optimizer.backward(sum(model(x)));
    optimizer.step();
    EXPECT_NEAR(static_cast<double>(memory_use(device).current - before) / 2048 / 2048, batches == 1 ? 14 : 18, 0.2);
  }
}

TEST_P(Frozen, AReplayTakesTheGradientsThatWereLeftBeforeIt) {
  Linear model(4, 1, {.bias = false});
  model.to(device, Precision::kFp32);
  model.weight.fill(0);
  Sgd optimizer(model, {.lr = 1, .momentum = 0});
  const Tensor x = filled({1, 4}, 1);
  const auto step = as_step([&] {
    optimizer.backward(sum(model(x)));
    optimizer.step();
  });
  for (int i = 0; i < 3; ++i) step();
  EXPECT_TRUE(has_values(model.weight, {-3, -3, -3, -3}));
  backward(sum(model(x)) * 10);
  for (int i = 0; i < 2; ++i) step();
  EXPECT_TRUE(has_values(model.weight, {-15, -15, -15, -15}));
}

TEST_P(Frozen, ThawingLosesNoBitOfAMasterOrAMoment) {
  const ExecutionScope execution({.deterministic = true});
  const Tensor x = random_normal({4, 8}).to(device);
  const auto end_of = [&](bool is_pinned) {
    manual_seed(1);
    Sequential model(Linear(8, 8), Lambda(tanh), Linear(8, 8));
    model.to(device);
    const Tensor view = model.parameters()[0].tensor.detach().view({64});
    // A model whose address is known never moves.
    if (is_pinned) view.data<const float>();
    Optimizer optimizer(model,
                        {{.rule = adamw_rule()}, {.of = in_layers(model, {"2"}), .rule = moving_average_rule(0.5F)}},
                        {.loss_scale = LossScaleOptions::fixed(8)});
    const auto step = as_step([&] {
      optimizer.backward(mean(pow(model(x), 2)));
      optimizer.step();
    });
    for (int turn = 0; turn < 8; ++turn) {
      model.layer("0").freeze(turn % 2 == 0);
      for (int i = 0; i < 3; ++i) step();
      if (turn == 2) Checkpoint(model, optimizer).restore(model, optimizer);
    }
    EXPECT_EQ(view.values(), model.parameters()[0].tensor.values());
    return Checkpoint(model, optimizer).tensors;
  };
  EXPECT_TRUE(end_of(false) == end_of(true));
}

TEST_P(Frozen, ACheckpointHasNoMomentsForAWeightThatNeverTrained) {
  Sequential model(Linear(8, 8), Linear(8, 8));
  model.to(device);
  AdamW optimizer(model, {.loss_scale = LossScaleOptions::fixed(8)});
  model.layer("0").freeze();
  const auto step = as_step([&] {
    optimizer.backward(mean(model(filled({2, 8}, 1))));
    optimizer.step();
  });
  step();
  const Checkpoint saved(model, optimizer);
  EXPECT_FALSE(saved.tensors.contains("run/moment1/0.weight"));
  EXPECT_TRUE(saved.tensors.contains("run/moment1/1.weight"));
  model.unfreeze();
  step();
  const StateSnapshot after(model, optimizer);
  saved.restore(model, optimizer);
  step();
  EXPECT_THAT(after.differences({model, optimizer}), testing::IsEmpty());
}

TEST_P(Frozen, ATeacherFollowsWhatIsWrittenToIt) {
  Linear teacher(1, 1, {.bias = false});
  teacher.to(device);
  teacher.freeze();
  teacher.weight.fill(1);
  const auto doubles = as_step([&] { teacher.weight.copy_from(teacher.weight * 2); });
  for (int i = 0; i < 3; ++i) doubles();
  EXPECT_EQ(teacher(filled({1}, 1)).item(), 8);
  for (int i = 0; i < 3; ++i) doubles();
  EXPECT_EQ(teacher(filled({1}, 1)).item(), 64);
}

struct TiedPair : Module {
  Tensor forward(const Tensor& x) override { return x; }
  Tensor first = add_parameter("first", Tensor::zeros({2}));
  Tensor second = add_parameter("second", first);
};

TEST_P(Aliases, ATiedWeightRestoresFromEitherName) {
  for (const std::vector<std::string>& names : {std::vector<std::string>{"first"}, {"second"}, {"first", "second"}}) {
    TiedPair model;
    model.to(device);
    Checkpoint file{Sequential()};
    for (const std::string& name : names) file.set(name, Tensor::full({2}, 3));
    file.restore(model);
    EXPECT_TRUE(has_values(model.second, {3, 3}));
    file.set("first", Tensor::full({2}, 4));
    file.set("second", Tensor::full({2}, 5));
    EXPECT_TRUE(refuses([&] { file.restore(model); }, {"first", "second", "differ"}));
  }
}

TEST_P(Aliases, AViewAndACloneCarryTheGradient) {
  const Tensor x = require_grad(Tensor::full({2, 4}, 1, DType::kFloat32, device));
  backward(sum((x * 2).view({4}, 4)) + sum(x.clone().view({8}) * 10));
  EXPECT_TRUE(has_values(grad(x), {10, 10, 10, 10, 12, 12, 12, 12}));
  EXPECT_FALSE(requires_grad(x.detach().clone()));
}

TEST_P(Aliases, AWriteIntoASliceReachesItsSource) {
  const Tensor x = Tensor::zeros({2, 3}, DType::kFloat32, device);
  const Tensor column = select(x, 1, 2);
  slice(x, 1, 0, 2).fill(1);
  select(select(x, 0, 1), 0, 2).fill(2);
  select(column, 0, 0).fill(3);
  select(transpose(x, 0, 1), 0, 0).copy_from(Tensor::from_values({4, 5}, {2}));
  reshape(transpose(x, 0, 1), {6}).fill(9);
  EXPECT_TRUE(has_values(x, {4, 1, 3, 5, 1, 2}));

  Linear model(2, 2, {.bias = false});
  model.to(device);
  model.weight.fill(1);
  const Tensor ones = Tensor::full({2}, 1, DType::kFloat32, device);
  EXPECT_TRUE(has_values(model(ones), {2, 2}));
  select(model.weight, 0, 1).fill(0);
  EXPECT_TRUE(has_values(model(ones), {2, 0}));
}

TEST_P(Aliases, AMaskOfOnesAndZerosIsRefused) {
  const Tensor q = random_normal({1, 1, 2, 8}).to(device);
  const Tensor keep = Tensor::from_values({1, 0}, {2}, DType::kFloat32, device);
  EXPECT_TRUE(refuses([&] { attention(q, q, q, {keep}); }, {"1 and 0", "log(mask)"}));
  EXPECT_TRUE(refuses([&] { masked_softmax(keep, keep > 0); }, {"1 and 0"}));
  EXPECT_TRUE(has_values(masked_softmax(keep, log(keep)), {1, 0}));
}

}  // namespace
}  // namespace mezzo
