#include <gmock/gmock.h>

#include "mezzo/framework/train/fed_steps.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Fed);

TEST_P(Fed, EachStepHasItsOwnBatchesAndSettingsAlsoWhenItIsTakenAgain) {
  constexpr int kSteps = 12;
  const auto build = [&](Precision precision) {
    manual_seed(1);
    Sequential model(Linear(4, 4), Lambda([](const Tensor& h) { return h + tanh(h * h); }));
    model.to(device, precision);
    return model;
  };
  // The eleventh overflows. Their sizes differ.
  const auto batch_at = [](int i) {
    return Tensor::full({1 + i % 3, 4}, i == 10 ? 2000 : 0.1F * static_cast<float>(i % 7));
  };
  const auto rate_at = [](int64_t step) { return 0.02 * static_cast<double>(1 + step % 4); };
  const OptimizerOptions options{1, LossScaleOptions::fixed(8)};
  Sequential exact = build(Precision::kFp32);
  Optimizer of_exact(exact, {{{}, adam_rule(0.5F), 1, 0.1F, {kSteps, rate_at}}}, options);
  for (int i = 0; i < 2 * kSteps; ++i) {
    of_exact.backward(mean(exact(batch_at(i).to(device))));
    if (i % 2 == 1) of_exact.step();
  }

  for (const Device& place : {Device::cpu(), device}) {
    Sequential model = build(Precision::kFp16);
    const Optimizer optimizer(model, {{.rule = adam_rule()}}, options);
    std::vector<Healing> healings;
    FedSteps steps(optimizer, [&](const Batch& batch) { return mean(model(batch["x"])); },
                   {.accumulate = 2, .on_healing = [&](const Healing& healing) { healings.push_back(healing); }});
    for (int i = 0; i < 2 * kSteps; ++i) {
      const Tensor x = batch_at(i).to(place);
      steps.feed({{"x", x}}, {{static_cast<float>(rate_at(i / 2)), 0.1F, 0.5F, 0.999F, 1e-8F}});
      x.fill(kNan);
    }
    const StepStatus status = steps.finish();
    EXPECT_EQ(status.updates(), kSteps);
    EXPECT_FLOAT_EQ(status.lr, rate_at(kSteps - 1));
    ASSERT_EQ(healings.size(), 1);
    EXPECT_EQ(healings[0].promoted[0].step, 6);
    EXPECT_TRUE(is_close(model.parameters()[0].tensor, exact.parameters()[0].tensor, 0.01));
  }
}

TEST_P(Fed, BadBatchesAreExplainedOrRefusedAndTheRunGoesOn) {
  Linear model(4, 2);
  model.to(device, Precision::kFp32);
  std::vector<Skips> seen;
  FedSteps steps(Sgd(model), [&](const Batch& batch) { return mean(model(batch["x"])); },
                 {.on_skips = [&](const Skips& skips) { seen.push_back(skips); }});
  const auto feed = [&](float value, int64_t width = 4, float lr = 0.1F) {
    steps.feed({{"x", Tensor::full({2, width}, value)}}, {{lr}});
  };
  for (const float value : {1.0F, 1.0F, kNan, 1.0F}) feed(value);
  EXPECT_TRUE(refuses([&] { feed(1, 5); }, {"[2, 5]"}));
  EXPECT_TRUE(refuses([&] { feed(1, 4, -1); }, {"lr"}));
  feed(1);
  EXPECT_EQ(steps.finish().updates(), 4);
  ASSERT_EQ(seen.size(), 1);
  EXPECT_EQ(seen[0].last_step, 3);
  EXPECT_THAT(seen[0].blame.value_or(Blame()).message(), testing::HasSubstr("holds NaN"));
}

}  // namespace
}  // namespace mezzo
