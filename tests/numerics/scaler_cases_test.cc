#include <cmath>
#include <random>

#include "mezzo/tests/support/on_device_and_path.h"
#include "mezzo/tests/support/scratch_folder.h"
#include "mezzo/tests/support/toy_model.h"

namespace mezzo {
namespace {

class ScalerCase : public OnDeviceAndPath {
 protected:
  std::function<void()> step_of(const ToyModel& model, Optimizer& optimizer) const {
    return as_step([&] {
      optimizer.backward(model.loss());
      optimizer.step();
    });
  }
};
MEZZO_RUN_ON(ScalerCase, "cpu_eager", "cpu_replayed", "cuda_eager", "cuda_replayed");

void repeat(int times, const std::function<void()>& step) {
  for (int i = 0; i < times; ++i) step();
}

TEST_P(ScalerCase, TheRule) {
  ToyModel model({{1}}, device);
  Sgd sgd(model);
  const auto step = step_of(model, sgd);
  EXPECT_EQ(sgd.status().loss_scale, 65536);
  repeat(1999, step);
  model.set_gradient(0, {kInf});
  step();
  EXPECT_EQ(sgd.status().loss_scale, 32768);
  EXPECT_EQ(sgd.status().skipped_steps, 1);
  model.set_gradient(0, {0});
  repeat(1999, step);
  EXPECT_EQ(sgd.status().loss_scale, 32768);
  step();
  EXPECT_EQ(sgd.status().loss_scale, 65536);
}

// Recorded from torch.amp.GradScaler(growth_interval=3), with an overflow at each x.
TEST_P(ScalerCase, TheRuleMatchesGradScaler) {
  const std::string overflows = "..x...xx......x.x....";
  const std::vector<int> exponents = {16, 16, 15, 15, 15, 16, 15, 14, 14, 14, 15,
                                      15, 15, 16, 15, 15, 14, 14, 14, 15, 15};
  ToyModel model({{1}}, device);
  Sgd sgd(model, {.loss_scale = LossScaleOptions{.growth_interval = 3}});
  const auto step = step_of(model, sgd);
  for (size_t i = 0; i < overflows.size(); ++i) {
    model.set_gradient(0, {overflows[i] == 'x' ? kInf : 1});
    step();
    EXPECT_EQ(sgd.status().loss_scale, std::ldexp(1.0F, exponents[i])) << "step " << i + 1;
  }
}

TEST_P(ScalerCase, Collapse) {
  ToyModel model({{1}}, device);
  Sgd sgd(model, {.loss_scale = LossScaleOptions{.floor = 1024, .patience = 5}});
  const auto step = step_of(model, sgd);
  model.set_gradient(0, {kNan});
  repeat(100, step);
  model.set_gradient(0, {1});
  step();
  EXPECT_TRUE(sgd.status().halted);
  EXPECT_EQ(sgd.status().steps, 6 + 5);
  EXPECT_EQ(sgd.status().loss_scale, 1024);
  EXPECT_TRUE(has_values(model.weights[0], {1}));
}

TEST_P(ScalerCase, ACleanStepRestoresPatience) {
  ToyModel model({{1}}, device);
  Sgd sgd(model, {.loss_scale = LossScaleOptions{.initial = 1, .patience = 2}});
  const auto step = step_of(model, sgd);
  for (const float gradient : {kNan, 1.0F, kNan, 1.0F, kNan, kNan}) {
    EXPECT_FALSE(sgd.status().halted);
    model.set_gradient(0, {gradient});
    step();
  }
  EXPECT_TRUE(sgd.status().halted);
}

TEST_P(ScalerCase, Runaway) {
  ToyModel model({{1}}, device);
  Sgd sgd(model, {.loss_scale = LossScaleOptions{.growth_interval = 1}});
  repeat(200, step_of(model, sgd));
  EXPECT_EQ(sgd.status().loss_scale, 0x1p24F);
  EXPECT_EQ(sgd.status().skipped_steps, 0);
}

TEST_P(ScalerCase, ScaleAboveFp16sRange) {
  ToyModel model({{1}}, device);
  Sgd sgd(model);
  model.set_gradient(0, {1});
  Tensor scaled;
  repeat(3, as_step([&] {
           sgd.backward(model.loss());
           scaled = grad(model.weights[0]).clone();
           sgd.step();
         }));
  EXPECT_TRUE(has_values(scaled, {65536}));
  EXPECT_TRUE(refuses([&] { sgd.backward(cast(model.loss(), DType::kFloat16)); }, {"fp32"}));
}

TEST_P(ScalerCase, ScaleBelowOne) {
  ToyModel model({{0}}, device);
  Sgd sgd(model, {.lr = 0x1p-17F, .loss_scale = LossScaleOptions::fixed(0x1p-16F)});
  repeat(3, as_step([&] {
           sgd.backward(sum(cast(model.weights[0], DType::kFloat16)) * 131072);
           sgd.step();
         }));
  EXPECT_EQ(sgd.status().gradient_norm, 131072);
  EXPECT_TRUE(has_values(model.weights[0], {-3}));
}

TEST_P(ScalerCase, OneBadValue) {
  std::vector<float> gradient(4099, 1);
  ToyModel model({{1, 2}, gradient}, device);
  AdamW adam(model);
  const auto step = step_of(model, adam);
  model.set_gradient(1, gradient);
  repeat(2, step);
  for (const float bad : {kNan, -kInf}) {
    gradient.back() = bad;
    model.set_gradient(1, gradient);
    EXPECT_TRUE(skips_cleanly(model, adam, step));
  }
  EXPECT_EQ(adam.status().skipped_steps, 2);
}

TEST_P(ScalerCase, Clipping) {
  for (const float scale : {0x1p-20F, 1.0F, 65536.0F, 0x1p64F}) {
    ToyModel model({{0}, {0}}, device);
    Sgd sgd(model, {.lr = 1, .clip_norm = 1, .loss_scale = LossScaleOptions::fixed(scale)});
    model.set_gradient(0, {3});
    model.set_gradient(1, {4});
    repeat(3, step_of(model, sgd));
    EXPECT_TRUE(is_close({model.weights[0].item(), model.weights[1].item()}, {-3 * 0.6, -3 * 0.8}, 1e-6)) << scale;
  }
}

TEST_P(ScalerCase, Accumulation) {
  ToyModel model({{0}}, device);
  Sgd sgd(model, {.lr = 1});
  model.set_gradient(0, {1});
  const Tensor first_factor = filled({}, 1);
  const auto step = as_step([&] {
    const Tensor first = model.loss();
    sgd.backward(record("spoil", first.detach(), {first},
                        [&](Gradients& gradients) { gradients.set(0, gradients.of_output() * first_factor); }));
    sgd.backward(model.loss());
    sgd.step();
  });
  repeat(2, step);
  EXPECT_TRUE(has_values(model.weights[0], {-2}));
  first_factor.fill(kInf);
  step();
  EXPECT_TRUE(has_values(model.weights[0], {-2}));
  EXPECT_EQ(sgd.status().loss_scale, 32768);
  first_factor.fill(1);
  step();
  EXPECT_TRUE(has_values(model.weights[0], {-3}));
}

TEST_P(ScalerCase, Schedule) {
  ToyModel model({{0}}, device);
  AdamW adam(model, {.lr = 0.1F, .weight_decay = 0, .schedule = {.decay = Decay::kStep, .step_every = 1}});
  const auto step = step_of(model, adam);
  model.set_gradient(0, {kInf});
  repeat(2, step);
  model.set_gradient(0, {5});
  step();
  // Only with t = 1 is Adam's first move exactly the rate.
  EXPECT_NEAR(model.weights[0].item(), -0.1, 1e-6);
  step();
  EXPECT_NEAR(model.weights[0].item(), -0.11, 1e-6);
}

TEST_P(ScalerCase, RunningStatistics) {
  Sequential model(Conv2d(3, 8, 3), BatchNorm(8), Lambda(relu));
  model.to(device);
  Sgd sgd(model, {.loss_scale = LossScaleOptions{.initial = 64}});
  const Tensor clean = random_normal({4, 6, 6, 3}).to(device);
  const Tensor images = clean.clone();
  const auto step = as_step([&] {
    sgd.backward(mean(model(images)));
    sgd.step();
  });
  repeat(2, step);
  EXPECT_NE(model.buffers()[0].tensor.values(), std::vector<float>(8));
  images.copy_from(clean * 100'000);
  EXPECT_TRUE(skips_cleanly(model, sgd, step));
  EXPECT_EQ(sgd.status().overflow, Overflow::kForward);
  model.eval();
  EXPECT_TRUE(std::isfinite(sum(model(clean)).item()));
}

TEST_P(ScalerCase, AVarianceBeyondFp32IsNotCommitted) {
  BatchNorm model(1);
  model.to(device, Precision::kFp32);
  Sgd sgd(model);
  const Tensor x = Tensor::from_values({1e25F, -1e25F}, {2, 1}, DType::kFloat32, device);
  repeat(3, as_step([&] {
           sgd.backward(sum(model(x)));
           sgd.step();
         }));
  EXPECT_EQ(sgd.status().skipped_steps, 3);
  EXPECT_TRUE(has_values(model.running_variance, {1}));
}

TEST_P(ScalerCase, Resume) {
  const SgdOptions options{.loss_scale = LossScaleOptions{.initial = 8, .growth_interval = 4}};
  const ScratchFolder folder;
  ToyModel first({{1}}, device);
  Sgd before(first, options);
  repeat(3, step_of(first, before));
  Checkpoint(first, before).save(folder.path("state"));

  ToyModel second({{1}}, device);
  Sgd after(second, options);
  const auto step = step_of(second, after);
  repeat(2, step);  // a graph that is already recorded must see what is loaded
  Checkpoint::load(folder.path("state")).restore(second, after);
  EXPECT_EQ(after.status().loss_scale, 8);
  step();
  EXPECT_EQ(after.status().loss_scale, 16);
}

TEST_P(ScalerCase, MasterWeights) {
  ToyModel model({{1}}, device);
  Sgd sgd(model, {.lr = 1e-4F});
  model.set_gradient(0, {-1});
  repeat(10'000, step_of(model, sgd));
  EXPECT_NEAR(model.weights[0].item(), 2, 1e-3);
  EXPECT_TRUE(has_values(half({1}, {1}) + 1e-4F, {1}));
}

TEST_P(ScalerCase, AdamsEpsilon) {
  ToyModel model({{1}}, device);
  AdamW adam(model, {.weight_decay = 0});
  repeat(3, step_of(model, adam));
  EXPECT_EQ(adam.status().updates(), 3);
  EXPECT_TRUE(has_values(model.weights[0], {1}));
}

}  // namespace

}  // namespace mezzo
