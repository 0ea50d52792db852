#include <gmock/gmock.h>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

using testing::HasSubstr;

class Blaming : public OnDevice {
 protected:
  void SetUp() override {
    OnDevice::SetUp();
    if (IsSkipped()) return;
    model = std::make_unique<ResNet>("resnet8", ResNetOptions{.classes = 4});
    model->to(device);
    images = random_normal({4, 8, 8, 3}).to(device);
    labels = Tensor::from_labels({0, 1, 2, 3}, device);
  }

  Tensor weight_of(const std::string& layer) const { return model->layer(layer).parameters().front().tensor; }

  Blame expect_blame(Cause cause, const std::string& layer, const std::string& op, Pass pass, float scale = 1) {
    const Blame blame = find_blame(*model, loss, scale).value_or(Blame{.op = "nothing was blamed"});
    EXPECT_EQ(std::tuple(name_of(blame.cause), blame.layer, blame.op, name_of(blame.pass)),
              std::tuple(name_of(cause), layer, op, name_of(pass)));
    return blame;
  }

  std::unique_ptr<Module> model;
  Tensor images;
  Tensor labels;
  BatchLoss loss = [this] { return cross_entropy((*model)(images), labels); };
};
MEZZO_RUN_ON(Blaming, "cpu", "cuda");

TEST_P(Blaming, AHealthyBatchHasNoneAndLeavesNoTrace) {
  Sgd sgd(*model);
  sgd.backward(loss());
  const std::vector<float> gradient = grad(weight_of("fc")).values();
  EXPECT_TRUE(keeps_state(*model, sgd, [&] {
    EXPECT_FALSE(find_blame(*model, loss, 1024));
    measure_numerics(*model, loss, 1024);
  }));
  EXPECT_TRUE(has_values(grad(weight_of("fc")), gradient));
}

TEST_P(Blaming, AForwardOverflowAndEachCure) {
  weight_of("layer2.0.conv2").fill(4000);
  const Blame blame = expect_blame(Cause::kOverflow, "layer2.0.conv2", "conv2d", Pass::kForward);
  EXPECT_FALSE(blame.nan);
  EXPECT_GT(blame.magnitude, 65504);
  EXPECT_THAT(blame.message(), testing::ContainsRegex("^layer2.0.conv2, forward \\(conv2d\\): output reached "
                                                      "[0-9.]+e\\+05, above FP16's 65504. Loss scaling cannot"));

  model->layer("layer2.0.conv2").set_precision(Precision::kFp32);
  EXPECT_TRUE(all_finite(*model, loss));
  model->to(device);
  EXPECT_FALSE(all_finite(*model, loss));
  model->set_precision(Op::kConv2d, Precision::kFp32);
  EXPECT_TRUE(all_finite(*model, loss));
  if (!supports(device, Precision::kBf16)) return;
  model->to(device, Precision::kBf16);
  EXPECT_TRUE(all_finite(*model, loss));
}

TEST_P(Blaming, ALayerThatFollowsItsInputCanBeKeptInFp32Too) {
  weight_of("layer3.0.bn2").fill(60'000);
  expect_blame(Cause::kOverflow, "layer3.0.bn2", "batch_norm", Pass::kForward);
  model->layer("layer3.0.bn2").set_precision(Precision::kFp32);
  EXPECT_EQ(model->layer("layer3.0.bn2")(Tensor::zeros({2, 64}, DType::kFloat16, device)).dtype(), DType::kFloat32);
  EXPECT_NE(find_blame(*model, loss).value_or(Blame()).layer, "layer3.0.bn2");
}

TEST_P(Blaming, AScaleThatIsTooLarge) {
  const Blame blame = expect_blame(Cause::kOverflow, "", "cross_entropy", Pass::kBackward, 0x1p24F);
  EXPECT_NEAR(blame.magnitude, 0x1p24 * 0.75 / 4, 0x1p24 * 0.05);
  EXPECT_THAT(blame.message(), HasSubstr("smaller scale"));
}

TEST_P(Blaming, BadData) {
  images.view({4}, 8).fill(kNan);
  const Blame blame = find_blame(*model, loss).value();
  EXPECT_EQ(std::tuple(blame.cause, blame.layer, blame.nan), std::tuple(Cause::kBadInput, "conv1", true));
  images.view({4}, 8).fill(1e6);
  EXPECT_THAT(find_blame(*model, loss).value().message(), HasSubstr("the input data reaches 1e+06"));
  images.view({4}, 8).fill(0);
  labels.fill(4);
  expect_blame(Cause::kBadInput, "", "cross_entropy", Pass::kForward);
}

TEST_P(Blaming, BadWeights) {
  for (const std::string layer : {"layer3.0.conv1", "conv1"}) {
    weight_of(layer).fill(1e5);
    EXPECT_EQ(expect_blame(Cause::kBadWeights, layer, "weight", Pass::kForward).magnitude, 1e5);
  }
  model->layer("bn1").buffers().back().tensor.fill(kInf);
  EXPECT_FALSE(expect_blame(Cause::kBadWeights, "bn1", "running_var", Pass::kForward).nan);
  weight_of("fc").fill(kNan);
  EXPECT_TRUE(expect_blame(Cause::kBadWeights, "fc", "weight", Pass::kForward).nan);
}

TEST_P(Blaming, WhatFp32CannotComputeEither) {
  loss = [this] { return sum(log((*model)(images) * 0 - 1)); };
  EXPECT_TRUE(expect_blame(Cause::kArithmetic, "", "log", Pass::kForward).nan);
}

TEST_P(Blaming, AMaskOfMinusInfinityIsInnocent) {
  const Tensor mask = Tensor::from_values({0, 0, 0, -kInf}, {4}, DType::kFloat32, device);
  labels.fill(0);
  loss = [&] { return cross_entropy((*model)(images) + mask, labels); };
  EXPECT_TRUE(all_finite(*model, loss));
}

TEST_P(Blaming, EveryInjectionIsTracedToItsLayer) {
  model->visit([&](Module& layer) {
    for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
      if (layer.path().empty()) return;
      const FaultInjector injector(*model, {{.layer = layer.path(), .value = kNan, .pass = pass, .element = 5}});
      EXPECT_TRUE(expect_blame(Cause::kInjected, layer.path(), "inject", pass).nan);
    }
  });
}

TEST_P(Blaming, ARunThatCannotRecoverStopsWithItsLastGoodState) {
  const ExecutionScope execution({.deterministic = true});
  const Dataset data = sample_dataset({.image_size = 4});
  const auto run = [&](const TrainOptions& options) {
    manual_seed(1);
    ResNet network("resnet8", {.classes = 10, .in_channels = 1});
    network.to(device);
    Sgd sgd(network, {.momentum = 0.9F, .loss_scale = LossScaleOptions{.initial = 8, .patience = 3}});
    const auto work = [&] {
      train(network, sgd, data, [](const Tensor& y, const Tensor& truth) { return cross_entropy(y, truth); }, options);
    };
    if (options.max_steps > 4) {
      EXPECT_TRUE(
          refuses<Diverged>(work, {"step 10", "6 skipped", "those of step 4", "layer1.0.bn2, backward", "NaN"}));
    } else {
      work();
    }
    return StateSnapshot(network, sgd);
  };
  const std::vector<Fault> faults = {Fault::parse("nan:layer1.0.bn2:5-500:backward")};
  EXPECT_EQ(run({.max_steps = 100, .batch_size = 64, .faults = faults})
                .differences(run({.max_steps = 4, .batch_size = 64, .faults = faults})),
            std::vector<std::string>());
}

}  // namespace

}  // namespace mezzo
