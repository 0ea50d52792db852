#include "mezzo/framework/module/model_state.h"
#include <gmock/gmock.h>
#include <numbers>
#include <thread>
#include "mezzo/tests/support/on_device_and_path.h"

namespace mezzo {
namespace {

MEZZO_PATH_SUITE(State);

class Counting : public Module {
 public:
  Linear& linear = add("linear", Linear(1, 1));
  Tensor calls = add_buffer("calls", Tensor::zeros({1}));

 private:
  Tensor forward(const Tensor& x) override {
    calls.copy_from(calls + 1);
    return linear(x);
  }
};

TEST_P(State, ASkippedStepUndoesAnyBuffer) {
  Counting model;
  model.to(device);
  Sgd sgd(model, {.loss_scale = LossScaleOptions::fixed(1)});
  const Tensor x = filled({1}, 1);
  const auto step = as_step([&] {
    sgd.backward(sum(model(x)));
    sgd.step();
  });
  for (int i = 0; i < 3; ++i) step();
  x.fill(kNan);
  EXPECT_TRUE(skips_cleanly(model, sgd, step));
  EXPECT_EQ(model.calls.item(), 3);
  model.calls.fill(10);
  EXPECT_TRUE(skips_cleanly(model, sgd, step));
  x.fill(1);
  step();
  EXPECT_EQ(model.calls.item(), 11);
}

// No op makes it, and it does not reach the loss.
TEST_P(State, ABufferThatStopsBeingFiniteSkipsTheStep) {
  Counting model;
  model.to(device);
  Sgd sgd(model, {.loss_scale = LossScaleOptions::fixed(1)});
  const Tensor x = filled({1}, 1);
  const Tensor written = filled({1}, 1);
  const auto step = as_step([&] {
    const Tensor y = model.call([&] {
      model.calls.copy_from(written);
      return model.linear(x);
    });
    sgd.backward(sum(y));
    sgd.step();
  });
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(skips_step(sgd, step));
  written.fill(kInf);
  EXPECT_TRUE(skips_cleanly(model, sgd, step));
}

TEST_P(State, ForwardSeesAWeightHoweverItWasWritten) {
  Linear model(1, 1, {.bias = false});
  model.to(device);
  const Tensor x = filled({1}, 1);
  Tensor y;
  const auto step = as_step([&] { y = model(x).detach().clone(); });
  const auto expect_output = [&](float value) {
    for (int i = 0; i < 3; ++i) {
      step();
      EXPECT_EQ(y.item(), value);
    }
  };
  model.weight.detach().fill(2);
  expect_output(2);
  model.weight.view({1}).copy_from(filled({1}, 3));
  expect_output(3);
  const Tensor theirs = from_dlpack(to_dlpack(model.weight));
  for (const float value : {4.0F, 5.0F}) {
    theirs.fill(value);
    expect_output(value);
  }
}

TEST_P(State, AStepFollowsEveryChangeToItsModel) {
  Sequential model(Linear(1, 1, {.bias = false}), Dropout(), Linear(1, 1, {.bias = false}));
  model.to(device);
  const auto set_weights = [&](float value) {
    for (const auto& [name, weight] : model.parameters()) weight.fill(value);
  };
  Sgd sgd(model, {.lr = 0x1p-30F, .loss_scale = LossScaleOptions::fixed(0x1p-10F)});
  const Tensor x = filled({7, 1}, 1);
  const auto step = as_step([&] {
    sgd.backward(mean(model(x)));
    sgd.step();
  });
  const auto settle = [&] {
    for (int i = 0; i < 3; ++i) step();
  };
  set_weights(1);
  settle();
  model.eval();
  step();
  EXPECT_EQ(sgd.status().loss, 1);
  settle();
  {
    const auto hook = model.layer("0").on_output([](const Tensor& y) { return y * 4; });
    step();
    EXPECT_EQ(sgd.status().loss, 4);
    settle();
  }
  step();
  EXPECT_EQ(sgd.status().loss, 1);

  set_weights(1000);
  settle();
  EXPECT_TRUE(skips_step(sgd, step));
  model.layer("2").set_precision(Precision::kFp32);
  EXPECT_FALSE(skips_step(sgd, step));
  settle();
  const float both = sgd.status().gradient_norm;
  model.layer("0").freeze();
  step();
  EXPECT_NEAR(sgd.status().gradient_norm, both / std::numbers::sqrt2, 1);
}

TEST_P(State, OneFp16LayerBringsALossScale) {
  MEZZO_NEEDS_BF16(device);
  for (const bool beforehand : {true, false}) {
    Sequential model(Linear(1, 1), Linear(1, 1));
    model.to(device, Precision::kBf16);
    if (beforehand) model.layer("0").set_precision(Precision::kFp16);
    Sgd sgd(model, {.lr = 0});
    const Tensor x = filled({1}, 1);
    const auto step = as_step([&] {
      sgd.backward(sum(model(x)) * 1e-8F);
      sgd.step();
    });
    for (int i = 0; i < 3; ++i) step();
    EXPECT_EQ(sgd.status().loss_scale, beforehand ? 65536 : 1);
    model.layer("0").set_precision(Precision::kFp16);
    for (int i = 0; i < 3; ++i) step();
    EXPECT_EQ(sgd.status().loss_scale, 65536);
  }
}

TEST_P(State, SitesSayWhatRanAndWhy) {
  Sequential model(Linear(2, 2, {.bias = false}), Linear(2, 2, {.bias = false}));
  model.to(device);
  model.layer("1").set_precision(Precision::kFp32);
  model(filled({2}, 1));
  std::vector<std::tuple<std::string, std::string, DType, SiteReason>> seen;
  for (const Site& site : model.sites()) seen.emplace_back(site.layer, site.op, site.input, site.reason);
  EXPECT_THAT(seen, testing::ElementsAre(std::tuple("0", "linear", DType::kFloat16, SiteReason::kDefault),
                                         std::tuple("1", "linear", DType::kFloat32, SiteReason::kUser)));
}

TEST_P(State, MasksFollowTheModelsSeedOnAnyThread) {
  const auto masks = [&](bool elsewhere) {
    manual_seed(3);
    Sequential model{Dropout()};
    model.to(device);
    std::vector<float> values;
    const auto draw = [&] {
      manual_seed(elsewhere ? 99 : 3);
      values = model(filled({64}, 1)).values();
    };
    elsewhere ? std::thread(draw).join() : draw();
    return values;
  };
  EXPECT_EQ(masks(true), masks(false));
}

// A lent slot is cast at every use.
TEST_P(State, MezzosOwnCodeLendsNoSlot) {
  ResNet model("resnet8", {.classes = 4});
  model.to(device);
  AdamW optimizer(model);
  const Tensor images = random_normal({2, 8, 8, 3}).to(device);
  const Tensor labels = Tensor::from_labels({0, 1}, device);
  const BatchLoss loss = [&] { return cross_entropy(model(images), labels); };
  const auto step = as_step([&] {
    optimizer.backward(loss());
    optimizer.step();
  });
  for (int i = 0; i < 3; ++i) step();
  find_blame(model, loss);
  Checkpoint(model, optimizer).restore(model, optimizer);
  for (const auto& slots : {model.store()->parameters, model.store()->buffers}) {
    for (const Slot& slot : slots) EXPECT_FALSE(slot.lent) << slot.name;
  }
}

TEST(ReplayOnTheCpu, RefusesAStepThatAGpuWouldGetWrong) {
  Tensor x = Tensor::zeros({4});
  int calls = 0;
  const std::map<std::string, std::function<void()>> steps = {
      {"a host value", [&] { static_cast<void>(x * static_cast<float>(calls)); }},
      {"a fill", [&] { x.fill(static_cast<float>(calls)); }},
      {"a branch", [&] { calls > 2 ? relu(x) : sigmoid(x); }},
      {"less work",
       [&] {
         if (calls < 3) relu(x);
       }},
      {"a shape", [&] { slice(x, 0, 0, calls); }},
      {"a place", [&] { select(x, 0, calls); }},
      {"another tensor", [&] { x = x + 1; }},
  };
  for (const auto& [fault, work] : steps) {
    CapturedStep step(Device::cpu(), work);
    EXPECT_TRUE(refuses(
        [&] {
          for (calls = 1; calls <= 3; ++calls) step();
        },
        {"a GPU would replay"}))
        << fault;
  }
}

}  // namespace
}  // namespace mezzo
