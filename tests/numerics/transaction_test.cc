#include <cstdlib>
#include <random>

#include "mezzo/framework/graph/node.h"
#include "mezzo/tests/support/on_device_and_path.h"

namespace mezzo {
namespace {

MEZZO_PATH_SUITE(Transaction);

// $MEZZO_INJECTIONS asks for a longer run.
int injections() {
  const char* setting = std::getenv("MEZZO_INJECTIONS");
  return setting != nullptr ? std::stoi(setting) : 60;
}

// Two models take the same good batches, and one also takes spoilt steps in between. They must never differ.
TEST_P(Transaction, ASkippedStepLeavesNoTrace) {
  const ExecutionScope execution({.deterministic = true});
  std::mt19937 random(11);
  const auto pick = [&](int count) { return static_cast<int>(random() % count); };
  const Tensor images = random_normal({4, 6, 6, 3}).to(device);
  const Tensor labels = Tensor::from_labels({0, 1, 2, 3}, device);

  for (int left = injections(); left > 0;) {
    const int seed = pick(1000);
    const bool adam = pick(2) == 0;
    const int micro_batches = 1 + pick(2);
    const std::vector<Precision> precisions = supported(device);
    const Precision precision = precisions[pick(4) % precisions.size()];
    SCOPED_TRACE(testing::Message() << name_of(precision) << (adam ? ", AdamW, " : ", SGD, ") << left << " left");
    const auto make_model = [&] {
      manual_seed(seed);
      auto model = std::make_unique<ResNet>("resnet8", ResNetOptions{.classes = 4});
      model->to(device, precision);
      return model;
    };
    // The scale is fixed, so that the twin rounds its gradients alike.
    const auto make_optimizer = [&](Module& model) -> Optimizer {
      const Schedule schedule{Decay::kCosine, 2, 20};
      const LossScaleOptions scale = LossScaleOptions::fixed(64);
      if (adam) return AdamW(model, {.schedule = schedule, .clip_norm = 1, .loss_scale = scale});
      return Sgd(model, {0.01F, 0.9F, true, 1e-3F, schedule, 0, scale});
    };
    const auto make_step = [&](Module& model, Optimizer& optimizer) {
      return as_step([&] {
        for (int i = 0; i < micro_batches; ++i) optimizer.backward(cross_entropy(model(images), labels));
        optimizer.step();
      });
    };
    const auto model = make_model();
    const auto twin = make_model();
    Optimizer optimizer = make_optimizer(*model);
    Optimizer twin_optimizer = make_optimizer(*twin);

    std::vector<std::string> layers;
    model->visit([&](Module& module) { layers.push_back(module.path()); });
    std::vector<Fault> faults;
    for (int step = 1 + pick(3); faults.size() < 4 && left > 0; step += 1 + pick(3), --left) {
      Fault fault{layers[1 + pick(static_cast<int>(layers.size()) - 1)], std::array{kInf, -kInf, kNan}[pick(3)], step};
      fault.pass = pick(2) == 0 ? Pass::kForward : Pass::kBackward;
      if (pick(2) == 0) fault.element = pick(100'000);
      faults.push_back(fault);
    }
    FaultInjector injector(*model, faults);
    // The twin's faults never come, but make it run the same kernels.
    std::vector<Fault> dormant = faults;
    for (Fault& fault : dormant) fault.first_step = 1000;
    const FaultInjector twin_injector(*twin, dormant);
    const auto step = make_step(*model, optimizer);
    const auto twin_step = make_step(*twin, twin_optimizer);

    for (int number = 1; number <= faults.back().first_step + 1; ++number) {
      injector.set_step(number);
      const auto fault = std::ranges::find(faults, number, &Fault::first_step);
      if (fault == faults.end()) {
        ASSERT_FALSE(skips_step(optimizer, step));
        twin_step();
      } else {
        ASSERT_TRUE(skips_cleanly(*model, optimizer, step))
            << fault->value << " in " << fault->layer << ", " << name_of(fault->pass);
      }
    }
    EXPECT_EQ(StateSnapshot(*model, optimizer).differences({*twin, twin_optimizer}), std::vector<std::string>());
  }
}

TEST_P(Transaction, AFaultLeavesFusionElsewhereAlone) {
  Sequential model{Lambda(relu)};
  model.to(device);
  const FaultInjector faults(model, {{.layer = "0"}, {.layer = "0", .element = 1}});
  model(filled({4}, 1));  // a step begins with nothing pending
  const Tensor pending = batch_norm(filled({2, 8}, 1), filled({8}, 1), filled({8}, 0));
  model(filled({4}, 1));
  EXPECT_NE(node_of(pending), nullptr);
}

TEST_P(Transaction, APausedOptimizerHoldsTheFailedStepsWeights) {
  Linear model(1, 1);
  model.to(device);
  Sgd sgd(model, {.loss_scale = LossScaleOptions{.initial = 4}});
  sgd.pause_after(Overflow::kForward);
  const Tensor x = filled({1}, kNan);
  const auto step = as_step([&] {
    sgd.backward(sum(model(x)));
    sgd.step();
  });
  step();
  x.fill(1);
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(keeps_state(model, sgd, step));
  EXPECT_EQ(sgd.status().steps, 1);
  sgd.resume();
  EXPECT_FALSE(keeps_state(model, sgd, step));
}

}  // namespace

}  // namespace mezzo
