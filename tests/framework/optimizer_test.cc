#include <cmath>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/toy_model.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Optimizers);

void step(const ToyModel& model, Optimizer& optimizer) {
  optimizer.backward(model.loss());
  optimizer.step();
}

TEST_P(Optimizers, SgdWithMomentumAndDecay) {
  for (const bool nesterov : {false, true}) {
    ToyModel model({{2}}, device);
    Sgd sgd(model, {.lr = 0.1F, .momentum = 0.9F, .nesterov = nesterov, .weight_decay = 0.01F});
    double weight = 2;
    double velocity = 0;
    for (const float given : {1.0F, -3.0F, 0.5F}) {
      model.set_gradient(0, {given});
      step(model, sgd);
      const double gradient = given + 0.01 * weight;
      velocity = 0.9 * velocity + gradient;
      weight -= 0.1 * (nesterov ? gradient + 0.9 * velocity : velocity);
      EXPECT_NEAR(model.weights[0].item(), weight, 1e-6);
    }
  }
}

TEST_P(Optimizers, AdamWDecaysApartFromTheGradient) {
  ToyModel model({{2}}, device);
  AdamW adam(model, {.lr = 0.1F, .weight_decay = 0.5F});
  double weight = 2;
  double first = 0;
  double second = 0;
  int t = 0;
  for (const double gradient : {1.0, -3.0, 0.5}) {
    model.set_gradient(0, {static_cast<float>(gradient)});
    step(model, adam);
    ++t;
    first = 0.9 * first + 0.1 * gradient;
    second = 0.999 * second + 0.001 * gradient * gradient;
    weight =
        weight * 0.95 - 0.1 * first / (1 - std::pow(0.9, t)) / (std::sqrt(second / (1 - std::pow(0.999, t))) + 1e-8);
    EXPECT_NEAR(model.weights[0].item(), weight, 1e-5);
  }
}

// It has many parameters of ragged sizes, and uses some once, twice and three times.
class Reusing : public Module {
 public:
  Reusing() {
    for (int i = 0; i < 70; ++i) layers_.push_back(&add(std::to_string(i), Linear(5, 5)));
  }

 private:
  Tensor forward(const Tensor& x) override {
    Tensor y = x;
    for (size_t i = 0; i < layers_.size(); ++i) {
      for (size_t use = 0; use < i % 4; ++use) y = y + tanh((*layers_[i])(y));
    }
    return y;
  }

  std::vector<Module*> layers_;
};

TEST_P(Optimizers, GradientsGiveTheSameStepWhetherOrNotTheyWereAddedUpFirst) {
  const ExecutionScope execution({.deterministic = true});
  const auto weights_after_training = [&](bool reads_gradients) {
    manual_seed(2);
    Reusing model;
    model.to(device, Precision::kFp16);
    AdamW adam(model, {.lr = 0.01F, .loss_scale = LossScaleOptions::fixed(4)});
    const Tensor x = random_normal({3, 5}).to(device);
    const Tensor weight = model.parameters().back().tensor;
    for (int i = 0; i < 6; ++i) {
      if (i == 1) adam.accumulate(mean(model(x * 2)));
      if (i == 2) adam.backward(mean(model(x * 2)));
      if (i == 5) grad(weight).fill(100);
      adam.backward(mean(model(x)) * (i == 3 ? 1e30F : 1));
      if (reads_gradients) {
        EXPECT_NE(grad(weight).values(), std::vector<float>(5));
      }
      adam.step();
      EXPECT_TRUE(has_values(grad(weight), std::vector<float>(5)));
    }
    EXPECT_EQ(adam.status().skipped_steps, 1);
    std::vector<std::vector<float>> all;
    for (const auto& [name, parameter] : model.parameters()) all.push_back(parameter.values());
    return all;
  };
  EXPECT_EQ(weights_after_training(false), weights_after_training(true));
}

// A table that is read by rows and as a whole, between parameters of ragged sizes.
class Ragged : public Module {
 public:
  explicit Ragged(int64_t filler) {
    for (const int64_t size : {int64_t{2051}, int64_t{3}, filler})
      others_.push_back(add_parameter("p" + std::to_string(others_.size()), Tensor::full({size}, 0.5F)));
  }

 private:
  Tensor forward(const Tensor& ids) override {
    Tensor loss = cross_entropy(linear(embedding(ids, table_), table_), ids);
    for (const Tensor& other : others_) loss = loss + sum(other * sin(arange(0, other.numel(), 1, ids.device())));
    return loss;
  }

  Tensor first_ = add_parameter("first", random_normal({70}));
  Tensor table_ = add_parameter("table", random_normal({301, 24}, 0.3F));
  std::vector<Tensor> others_;
};

// A GPU's threads then take several packs each.
TEST_P(Optimizers, AParameterMovesAlikeInALargeModel) {
  const ExecutionScope execution({.deterministic = true, .recompute_from = 0});
  const auto after_training = [&](int64_t filler, bool is_adam) {
    manual_seed(2);
    Ragged model(filler);
    model.to(device, Precision::kFp16);
    const auto scale = LossScaleOptions::fixed(4);
    Optimizer optimizer = is_adam ? Optimizer(AdamW(model, {.lr = 0.01F, .loss_scale = scale}))
                                  : Optimizer(Sgd(model, {.lr = 0.01F, .momentum = 0.9F, .loss_scale = scale}));
    const Tensor ids = Tensor::from_labels({300, 7, 7, 0, 150}, device);
    for (int i = 0; i < 4; ++i) {
      if (i == 2) optimizer.accumulate(model(ids));
      optimizer.backward(model(ids) * (i == 1 ? 1e38F : 1));
      optimizer.step();
    }
    EXPECT_EQ(optimizer.status().updates(), 3);
    std::vector<std::vector<float>> starts;
    for (const auto& [name, parameter] : model.parameters())
      starts.emplace_back(parameter.values()).resize(std::min<int64_t>(parameter.numel(), 9000));
    return starts;
  };
  for (const bool is_adam : {false, true}) EXPECT_EQ(after_training(1 << 22, is_adam), after_training(9000, is_adam));
}

TEST_P(Optimizers, AGradientThatIsWrittenBetweenReplaysCounts) {
  ToyModel model({{0}}, device);
  model.set_gradient(0, {1});
  Sgd sgd(model, {.lr = 1, .momentum = 0, .loss_scale = LossScaleOptions::none()});
  CapturedStep captured(device, [&] { step(model, sgd); });
  for (int i = 0; i < 3; ++i) captured();
  grad(model.weights[0]).fill(10);
  captured();
  EXPECT_EQ(model.weights[0].item(), -14);
}

TEST_P(Optimizers, Schedules) {
  const auto rates = [&](const Schedule& schedule) {
    ToyModel model({{0}}, device);
    Sgd sgd(model, {.lr = 1, .schedule = schedule});
    std::vector<float> seen;
    for (int i = 0; i < 7; ++i) {
      step(model, sgd);
      seen.push_back(sgd.status().lr);
    }
    return seen;
  };
  EXPECT_TRUE(is_close(rates({Decay::kLinear, 2, 6}), {0.5, 1, 1, 0.75, 0.5, 0.25, 0}, 1e-6));
  EXPECT_TRUE(is_close(rates({Decay::kCosine, 2, 5}), {0.5, 1, 1, 0.75, 0.25, 0, 0}, 1e-6));
  EXPECT_TRUE(is_close(rates({.decay = Decay::kStep, .warmup_steps = 2, .step_every = 3}),
                       {0.5, 1, 1, 0.1, 0.1, 0.1, 0.01}, 1e-6));
}

TEST_P(Optimizers, TheLowPrecisionCopyFollowsTheMaster) {
  ToyModel model({{1}}, device);
  Sgd sgd(model, {.lr = 1});
  model.set_gradient(0, {0.25});
  step(model, sgd);
  EXPECT_TRUE(has_values(cast(model.weights[0], DType::kFloat16), {0.75}));
  model.weights[0].fill(3);
  EXPECT_TRUE(has_values(cast(model.weights[0], DType::kFloat16), {3}));
}

class Tied : public Module {
 public:
  Tensor first = add_parameter("first", Tensor::full({1}, 3));
  Tensor second = add_parameter("second", first);

 private:
  Tensor forward(const Tensor& x) override { return x * first * second; }
};

TEST_P(Optimizers, ATiedWeightIsUpdatedOnce) {
  Tied model;
  model.to(device, Precision::kFp32);
  EXPECT_EQ(model.parameter_count(), 1);
  Sgd sgd(model, {.lr = 0.25});
  sgd.backward(sum(model(Tensor::full({1}, 1, DType::kFloat32, device))));
  sgd.step();
  EXPECT_TRUE(has_values(model.second, {1.5}));
}

TEST(OptimizerErrors, NameTheCause) {
  ToyModel model({{1}}, Device::cpu());
  EXPECT_TRUE(refuses([&] { Sgd(model, {.lr = kNan}); }, {"lr"}));
  EXPECT_TRUE(refuses([&] { Sgd(model, {.schedule = {Decay::kCosine}}); }, {"total_steps"}));
  EXPECT_TRUE(refuses([&] { AdamW(model, {.loss_scale = LossScaleOptions::fixed(0)}); }, {"loss scale"}));
  Sgd sgd(model);
  EXPECT_TRUE(refuses([&] { sgd.step(); }, {"backward"}));
  model.to(Device::cpu());
  EXPECT_TRUE(refuses([&] { sgd.backward(model.loss()); }, {"moved"}));
}

}  // namespace

}  // namespace mezzo
