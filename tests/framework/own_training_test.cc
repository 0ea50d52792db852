// Training beyond the ResNets: a user's own data and ops, frozen layers, and dropout.

#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(OwnTraining);

// The target is twice the first input.
Samples line(int64_t count) {
  return {count, [=](int64_t index, int64_t) {
            const float x = static_cast<float>(index) / static_cast<float>(count) - 0.5F;
            return Sample{Tensor::from_values({x, 1}, {2}), Tensor::full({1}, 2 * x)};
          }};
}

TEST_P(OwnTraining, EachEpochBringsEachSampleOnceEagerlyAndReplayed) {
  SampleLoader loader({12,
                       [](int64_t index, int64_t epoch) {
                         return Sample{Tensor::full({2}, static_cast<float>(epoch)),
                                       Tensor::from_labels({static_cast<int32_t>(index)})};
                       }},
                      device, {.batch_size = 4});
  Batch batch;
  CapturedStep step(device, [&] { batch = loader.next(); });
  std::set<std::vector<float>> orders;
  for (int epoch = 0; epoch < 3; ++epoch) {
    std::vector<float> order;
    for (int i = 0; i < 3; ++i) {
      step();
      EXPECT_TRUE(has_values(batch.images, std::vector(8, static_cast<float>(epoch))));
      std::ranges::copy(batch.labels.values(), std::back_inserter(order));
    }
    EXPECT_EQ(std::set(order.begin(), order.end()).size(), 12);
    orders.insert(order);
  }
  EXPECT_EQ(batch.labels.shape(), Shape{4});
  EXPECT_EQ(orders.size(), 3);
}

TEST_P(OwnTraining, ARegressionIsLearnedAndEachSampleEvaluatedOnce) {
  Linear model(2, 1);
  model.to(device);
  Sgd optimizer(model, {.lr = 0.3F, .momentum = 0.5F});
  const Progress end = train(model, optimizer, line(64), line(13), mse_loss, {.epochs = 15, .batch_size = 8});
  EXPECT_LT(end.validation.loss, 1e-4);
  EXPECT_EQ(end.validation.images, 13);
  EXPECT_TRUE(std::isnan(end.validation.top1));
  EXPECT_EQ(train(model, optimizer, line(64), {}, mse_loss, {.batch_size = 8}).validation.images, 0);
}

TEST(OwnSamples, OneThatDiffersIsNamed) {
  SampleLoader loader(
      {4, [](int64_t index, int64_t) { return Sample{Tensor::zeros({index == 2 ? 3 : 2}), Tensor::zeros({})}; }}, {},
      {4});
  EXPECT_TRUE(refuses([&] { loader.next(); }, {"sample 2", "[3]", "[2]"}));
  EXPECT_TRUE(refuses([] { SampleLoader(line(3), {}, {4}); }, {"batch size"}));
  EXPECT_TRUE(refuses([] { SampleLoader({3}, {}, {1}); }, {"function"}));
}

Sequential small_network() { return Sequential(Linear(2, 70), BatchNorm(70), Dropout(0.2F), Linear(70, 1)); }

TEST_P(OwnTraining, FrozenLayersKeepEveryBitUntilACallbackThawsThem) {
  MEZZO_NEEDS_BF16(device);
  Sequential model = small_network();
  model.layer("0").freeze();
  model.to(device, Precision::kBf16);
  model.layer("1").freeze();
  AdamW optimizer(model, {.weight_decay = 0.5F});
  StateSnapshot before(model, optimizer);
  const auto on_epoch = [&](const Progress& at) {
    const StateSnapshot now(model, optimizer);
    const std::vector<std::string> changed = std::exchange(before, now).differences(now);
    EXPECT_THAT(changed, testing::Contains("3.weight"));
    for (const char* name : {"0.weight", "1.bias", "1.running_mean", "a moment of 0.weight"})
      EXPECT_EQ(std::ranges::count(changed, name) > 0, at.epoch == 2) << name << ", epoch " << at.epoch;
    for (const char* layer : {"0", "1"}) model.layer(layer).freeze(at.epoch != 1);
  };
  train(model, optimizer, line(32), {}, mse_loss, {.epochs = 3, .batch_size = 8}, {.on_epoch = on_epoch});
  const Batch batch = SampleLoader(line(8), device, {8}).next();
  EXPECT_TRUE(gradients_are_right(model, [&] { return mse_loss(model(batch.images), batch.labels); }));
}

TEST_P(OwnTraining, ARunWithDropoutResumesBitIdentically) {
  const ExecutionScope execution({.deterministic = true});
  std::optional<Checkpoint> halfway;
  const auto run = [&](uint64_t seed) {
    manual_seed(seed);
    Sequential model = small_network();
    model.to(device);
    AdamW optimizer(model);
    TrainOptions options{.epochs = 4, .batch_size = 4, .accumulate = 2};
    if (halfway) options.resume_from = halfway->restore(model, optimizer);
    const auto save = [&](const Progress& at) {
      if (at.epoch == 2) halfway.emplace(model, optimizer, at.bookmark);
    };
    train(model, optimizer, line(32), line(8), mse_loss, options, {.on_checkpoint = save});
    return StateSnapshot(model, optimizer);
  };
  const StateSnapshot unbroken = run(1);
  EXPECT_THAT(unbroken.differences(run(2)), testing::IsEmpty());
}

// It overflows only where dropout keeps the element, so the step must run again with its own mask.
TEST_P(OwnTraining, BlameDrawsTheFailedStepsMask) {
  Sequential model(Linear(2, 1), Lambda([](const Tensor& x) { return x * 0 + 40'000; }), Dropout(0.9F));
  model.to(device);
  Sgd optimizer(model, {.loss_scale = LossScaleOptions::fixed(0x1p-8F)});
  int blamed = 0;
  const auto on_skips = [&](const Skips& skips) {
    EXPECT_EQ(skips.blame.value_or(Blame()).op, "dropout") << "step " << skips.last_step;
    ++blamed;
  };
  train(model, optimizer, line(80), {}, mse_loss, {.batch_size = 1, .accumulate = 2, .blame_every_skip = true},
        {.on_skips = on_skips});
  EXPECT_GT(blamed, 2);
}

TEST(OwnOp, GetsARowOfThePrecisionTable) {
  const Op op = define_op("own_product", TypeRule::kLow, TypeRule::kFloat32);
  EXPECT_EQ(define_op("own_product", TypeRule::kLow, TypeRule::kFloat32), op);
  EXPECT_EQ(parse_op("own_product"), op);
  const Tensor x = Tensor::zeros({1});
  const PrecisionScope half(Precision::kFp16);
  EXPECT_EQ(types_for(op, {x}).input, DType::kFloat16);
  EXPECT_EQ(types_for(op, {x}).output, DType::kFloat32);
  EXPECT_EQ(types_for(define_op("own_sum", TypeRule::kFloat32, TypeRule::kFloat32), {x.to(DType::kFloat16)}).input,
            DType::kFloat32);
  const PrecisionScope overridden({Precision::kFp16, false, {{op, Precision::kBf16}}});
  EXPECT_EQ(types_for(op, {x}).input, DType::kBFloat16);
  EXPECT_TRUE(refuses([] { define_op("relu", TypeRule::kWidest, TypeRule::kWidest); }, {"another op named 'relu'"}));
  EXPECT_TRUE(refuses([] { define_op("clamp", TypeRule::kWidest, TypeRule::kWidest); }, {"another op named 'clamp'"}));
  EXPECT_TRUE(refuses([] { define_op("own_product", TypeRule::kWidest, TypeRule::kWidest); }, {"another op"}));
}

}  // namespace
}  // namespace mezzo
