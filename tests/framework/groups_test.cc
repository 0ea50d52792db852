#include <cmath>
#include "mezzo/tests/support/on_device_and_path.h"
#include "mezzo/tests/support/scratch_folder.h"
#include "mezzo/tests/support/toy_model.h"

namespace mezzo {
namespace {

constexpr double kExact = 1e-5;

class Groups : public OnDeviceAndPath {
 protected:
  void take_steps(Optimizer& optimizer, const BatchLoss& loss, int count) const {
    const auto step = as_step([&] {
      optimizer.backward(loss());
      optimizer.step();
    });
    for (int i = 0; i < count; ++i) step();
  }
};
MEZZO_RUN_ON(Groups, "cpu_eager", "cpu_replayed", "cuda_eager", "cuda_replayed");

ParameterFilter named(const std::string& name) {
  return [name](const NamedTensor& parameter) { return parameter.name == name; };
}

// The sign of the momentum.
UpdateRule signum_rule() {
  return composed_rule("signum", 1, [](ParameterUpdate& update) {
    update.moments[0] = update.moments[0] * 0.5F + update.gradient;
    update.weight = update.weight - update.lr * ((update.moments[0] > 0) - (update.moments[0] < 0));
  });
}

TEST_P(Groups, EachHasItsOwnRuleRateDecayAndSchedule) {
  ToyModel model({{1}, {1}, {1}, {1}, {1}}, device);
  for (size_t i = 0; i < 5; ++i) model.set_gradient(i, {2});
  Optimizer optimizer(
      model,
      {{.of = named("w0"), .rule = sgd_rule(), .lr = 0.125F, .weight_decay = 2},
       {.of = named("w1"), .rule = adamw_rule(), .lr = 0.01F},
       {.of = named("w2"), .rule = sgd_rule(), .lr = 1, .schedule = {3, [](int64_t update) { return 1 << update; }}},
       {.of = named("w3"), .rule = signum_rule(), .lr = 0.5F}});
  take_steps(optimizer, [&] { return model.loss(); }, 4);
  EXPECT_NEAR(model.weights[0].item(), 2 * std::pow(0.75, 4) - 1, kExact);
  EXPECT_NEAR(model.weights[1].item(), 0.96, kExact);
  EXPECT_EQ(model.weights[2].item(), 1 - 2 * (1 + 2 + 4 + 4));
  EXPECT_EQ(model.weights[3].item(), -1);
  EXPECT_EQ(model.weights[4].item(), 1);
}

TEST_P(Groups, NoDecayOnBiasesAndLayerWiseRates) {
  Sequential model(Linear(1, 1), Linear(1, 1));
  model.to(device, Precision::kFp32);
  for (const auto& [name, parameter] : model.parameters()) parameter.fill(1);
  Optimizer optimizer(model, {{.rule = adamw_rule(),
                               .lr = 0.5F,
                               .weight_decay = 1,
                               .no_decay = is_norm_or_bias,
                               .lr_factor = decaying_layer_rates(model, {"0", "1"}, 0.5F)}});
  const Tensor x = filled({1}, 1);
  take_steps(optimizer, [&] { return sum(model(x)) * 0; }, 3);
  std::vector<float> values;
  for (const auto& [name, parameter] : model.parameters()) values.push_back(parameter.item());
  EXPECT_EQ(values, std::vector<float>({27.0 / 64, 1, 0.125, 1}));
  EXPECT_TRUE(refuses([&] { in_layers(model, {"2"}); }, {"2"}));
}

TEST_P(Groups, AParameterThatBackwardMissesStaysAsItIs) {
  ToyModel model({{1}, {1}}, device);
  AdamW optimizer(model, {.lr = 0.1F, .weight_decay = 0.1F, .loss_scale = LossScaleOptions::none()});
  take_steps(optimizer, [&] { return sum(model.weights[0]); }, 10);
  EXPECT_EQ(model.weights[1].item(), 1);
  // Its first update is Adam's first.
  take_steps(optimizer, [&] { return sum(model.weights[1]); }, 1);
  EXPECT_NEAR(model.weights[1].item(), 0.99 - 0.1, kExact);
}

TEST_P(Groups, AHugeGradientIsClippedAndNotDropped) {
  ToyModel model({{0, 0}}, device);
  model.set_gradient(0, {3e20F, 4e20F});
  Sgd sgd(model, {.lr = 1, .clip_norm = 1, .loss_scale = LossScaleOptions::none()});
  take_steps(sgd, [&] { return model.loss(); }, 3);
  EXPECT_TRUE(is_close(model.weights[0].values(), {-1.8, -2.4}, kExact));
  EXPECT_NEAR(sgd.status().gradient_norm / 5e20, 1, kExact);
}

TEST_P(Groups, AnOptimizerOfALayerTrainsThatLayer) {
  Sequential model(Linear(1, 1), Linear(1, 1));
  model.to(device, Precision::kFp32);
  for (const auto& [name, parameter] : model.parameters()) parameter.fill(1);
  Sgd sgd(model.layer("1"), {.lr = 0.125F});
  const Tensor x = filled({1}, 1);
  take_steps(sgd, [&] { return sum(model(x)); }, 4);
  std::vector<float> values;
  for (const auto& [name, parameter] : model.parameters()) values.push_back(parameter.item());
  EXPECT_EQ(values, std::vector<float>({1, 1, 0, 0.5}));
}

TEST_P(Groups, WeightedBatchesAddUpToOneLargeBatch) {
  const Tensor x = random_normal({8, 4}).to(device);
  const Tensor labels = Tensor::from_labels({0, -100, -100, -100, 1, 2, 0, -100}, device);
  const Tensor halves[] = {labels.view({4}), labels.view({4}, 4)};
  const CrossEntropyOptions options{.ignored_label = -100};
  const auto weights_after = [&](bool in_halves) {
    manual_seed(2);
    Linear model(4, 3);
    model.to(device, Precision::kFp32);
    Sgd sgd(model);
    const auto step = as_step([&] {
      for (int64_t i = 0; in_halves && i < 2; ++i)
        sgd.backward(cross_entropy(model(slice(x, 0, 4 * i, 4 * i + 4)), halves[i], options),
                     counted_share(halves[i], options));
      if (!in_halves) sgd.backward(cross_entropy(model(x), labels, options));
      sgd.step();
    });
    for (int i = 0; i < 3; ++i) step();
    return std::pair(model.weight.clone(), sgd.status().loss);
  };
  EXPECT_TRUE(is_close(weights_after(true).first, weights_after(false).first, kExact));
  EXPECT_NEAR(weights_after(true).second, weights_after(false).second, kExact);
}

// A diagonal gradient's singular values are its entries, so each follows the quintic by itself.
TEST_P(Groups, MuonOrthogonalises) {
  Linear model(2, 8, {.bias = false});
  model.to(device);
  model.weight.fill(0);
  std::vector<float> slopes(16);
  slopes[0] = 3;
  slopes[3] = -4;
  const Tensor gradient = Tensor::from_values(slopes, {8, 2}, DType::kFloat32, device);
  Optimizer muon(model, {{.rule = muon_rule(), .lr = 0.5F}});
  take_steps(muon, [&] { return sum(model.weight * gradient); }, 3);
  std::vector<double> expected(16);
  for (const size_t i : {0, 3}) {
    double value = slopes[i] / 5;
    for (int step = 0; step < 5; ++step)
      value = 3.4445 * value - 4.775 * std::pow(value, 3) + 2.0315 * std::pow(value, 5);
    expected[i] = -3 * 0.5 * 2 * value;
  }
  EXPECT_TRUE(is_close(model.weight.values(), expected, 0.02));
  Linear with_bias(2, 2);
  with_bias.to(device);
  EXPECT_TRUE(refuses([&] { Optimizer(with_bias, {{.rule = muon_rule()}}); }, {"muon", "bias"}));
}

TEST_P(Groups, MuonCanFixTheNorm) {
  Linear model(4, 2, {.bias = false});
  model.to(device);
  model.weight.fill(7);
  Optimizer muon(model, {{.rule = muon_rule({.fixed_norm = true}), .lr = 0}});
  take_steps(muon, [&] { return sum(model.weight); }, 3);
  EXPECT_TRUE(is_close(model.weight.values(), std::vector(8, 0.5), 1e-6));
}

TEST_P(Groups, AnIndependentRuleGivesTheSameBitsSideBySide) {
  const ExecutionScope execution({.deterministic = true});
  const Tensor x = random_normal({16, 64}).to(device);
  const auto trained = [&](bool is_independent) {
    manual_seed(2);
    Sequential model;
    for (int layer = 0; layer < 11; ++layer) model.append(Linear(64, 64, {.bias = false}));
    model.to(device, Precision::kFp32);
    UpdateRule rule = muon_rule({.newton_schulz_steps = 2});
    rule.is_independent = is_independent;
    Optimizer optimizer(model, {{.rule = rule, .lr = 0.02F}});
    take_steps(optimizer, [&] { return mse_loss(model(x), x); }, 4);
    EXPECT_EQ(optimizer.status().updates(), 4);
    return StateSnapshot(model, optimizer);
  };
  EXPECT_EQ(trained(true).differences(trained(false)), std::vector<std::string>());
}

TEST_P(Groups, AMovingAverageStandsInForTheWeights) {
  ToyModel model({{8}}, device);
  model.set_gradient(0, {1});
  Optimizer optimizer(model, {{.rule = sgd_rule(), .lr = 1}, {.rule = moving_average_rule(0.5F)}});
  take_steps(optimizer, [&] { return model.loss(); }, 3);
  {
    const AveragedWeights averaged(optimizer);
    EXPECT_EQ(model.weights[0].item(), ((7 + 6) / 2.0 + 5) / 2);
    EXPECT_EQ(cast(model.weights[0], DType::kFloat16).item(), model.weights[0].item());
  }
  EXPECT_EQ(model.weights[0].item(), 5);
}

TEST_P(Groups, AllAreSkippedAsOneAndResumeFromACheckpoint) {
  const ExecutionScope execution({.deterministic = true});
  const Tensor x = random_normal({4, 8}).to(device);
  const Tensor divisor = filled({}, 1);
  struct Run {
    Sequential model{Linear(8, 8), LayerNorm(8), Linear(8, 8)};
    std::optional<Optimizer> optimizer;
  };
  const auto prepare = [&](Run& run) {
    run.model.to(device);
    const UpdateRule own = composed_rule("own", 2, [&](ParameterUpdate& update) {
      update.moments[1] = update.moments[1] + update.gradient / update.count;
      update.weight = update.weight - update.lr * update.moments[1] / divisor;
    });
    run.optimizer.emplace(run.model,
                          std::vector<ParameterGroup>{{is_matrix_or_filter, muon_rule(), 0.02F},
                                                      {in_layers(run.model, {"1"}), own, 0.1F},
                                                      {{}, adamw_rule(), 0.01F, 0.1F, {Decay::kCosine, 2, 20}},
                                                      {.rule = moving_average_rule(0.9F)}},
                          OptimizerOptions{.loss_scale = LossScaleOptions::fixed(8)});
    return as_step([&] {
      run.optimizer->backward(mse_loss(run.model(x), x));
      run.optimizer->step();
    });
  };
  Run first;
  const auto step = prepare(first);
  Optimizer& optimizer = first.optimizer.value();
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(skips_step(optimizer, step));
  divisor.fill(0);
  EXPECT_TRUE(skips_cleanly(first.model, optimizer, step));
  EXPECT_EQ(optimizer.status().overflow, Overflow::kUpdate);
  divisor.fill(1);
  const Tensor kept = x.clone();
  x.fill(kInf);
  EXPECT_TRUE(skips_cleanly(first.model, optimizer, step));
  x.copy_from(kept);

  const ScratchFolder folder;
  Checkpoint(first.model, optimizer).save(folder.path("file"));
  Run second;
  const auto second_step = prepare(second);
  Checkpoint::load(folder.path("file")).restore(second.model, second.optimizer.value());
  for (int i = 0; i < 3; ++i) {
    step();
    second_step();
  }
  EXPECT_EQ(StateSnapshot(first.model, optimizer).differences({second.model, second.optimizer.value()}),
            std::vector<std::string>());
  AdamW other(second.model);
  EXPECT_TRUE(refuses([&] { Checkpoint::load(folder.path("file")).restore(second.model, other); }, {"0.weight"}));
}

}  // namespace
}  // namespace mezzo
