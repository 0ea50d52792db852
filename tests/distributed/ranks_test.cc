// Every rank runs these. launch_test.sh starts them.

#include <gmock/gmock.h>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/toy_model.h"

namespace mezzo {
namespace {

class Ranks : public OnDevice {
 protected:
  static void SetUpTestSuite() { group = Group::join({.timeout_seconds = 60, .bucket_bytes = 256}); }
  static void TearDownTestSuite() { group = {}; }

  void SetUp() override {
    OnDevice::SetUp();
    ASSERT_GT(group.size(), 1);
    if (device.is_cuda()) device = group.device();
  }

  static bool is_the_same_on_all(const Module& model) {
    std::string bytes;
    for (const auto& [name, stored] : Checkpoint(model).tensors) bytes.append(stored.bytes.begin(), stored.bytes.end());
    return std::ranges::count(group.gather(bytes), bytes) == group.size();
  }

  Sequential network(bool with_norm, Precision precision) const {
    Sequential model(Conv2d(1, 8, 3, {.stride = 2}));
    with_norm ? static_cast<void>(model.append(BatchNorm(8))) : static_cast<void>(model.append(Sequential()));
    model.append(Sequential(Lambda(gelu), Conv2d(8, 8, 3), Lambda(global_avg_pool), Linear(8, 10)));
    model.to(device, precision);
    return model;
  }

  static inline Group group;
  const Dataset data = sample_dataset({.image_size = 8});
  const LossFunction loss = [](const Tensor& logits, const Tensor& labels) { return cross_entropy(logits, labels); };
};
MEZZO_RUN_ON(Ranks, "cpu", "cuda");

TEST_P(Ranks, GiveTheWeightsOfOneRankWithAllTheirBatches) {
  Sequential alone = network(false, Precision::kFp32);
  manual_seed(group.rank() == 0 ? 1 : 99);  // the others start from rank 0's weights
  Sequential shared = network(false, Precision::kFp32);
  Sgd own(alone, {.momentum = 0.9F, .clip_norm = 0.2F});
  Sgd common(shared, {.momentum = 0.9F, .clip_norm = 0.2F});
  const Progress expected =
      train(alone, own, data, loss, {.max_steps = 12, .batch_size = 32L * group.size(), .accumulate = 2});
  const Progress actual =
      train(shared, common, data, loss, {.max_steps = 12, .batch_size = 32, .accumulate = 2, .group = group});
  for (size_t i = 0; i < alone.parameters().size(); ++i)
    EXPECT_TRUE(is_close(shared.parameters()[i].tensor, alone.parameters()[i].tensor, tolerance_of(Precision::kFp32)));
  EXPECT_TRUE(is_the_same_on_all(shared));
  EXPECT_NEAR(actual.loss, expected.loss, 1e-5);
  EXPECT_EQ(actual.validation.images, data.validation.size());
  EXPECT_NEAR(actual.validation.loss, expected.validation.loss, 1e-5);
}

TEST_P(Ranks, SeveralModelsStayAlikeAndHealAsOne) {
  Sequential student = network(true, Precision::kFp16);
  Sequential critic(Linear(10, 4), BatchNorm(4), Linear(4, 1));
  critic.to(device);
  // It overflows on one rank alone.
  const float gain = group.rank() == 1 ? 1e6F : 1;
  Sequential teacher(Linear(10, 10), Lambda([=](const Tensor& x) { return tanh(x * gain); }));
  teacher.to(device);
  teacher.freeze();
  teacher.set_name("teacher");
  Optimizer of_student = AdamW(student);
  Optimizer of_critic = Sgd(critic);
  for (Optimizer* optimizer : {&of_student, &of_critic}) optimizer->distribute(group);
  Loader loader(data.train, device, {.batch_size = 16, .seed = static_cast<uint64_t>(group.rank())});
  const auto scores = [&](const Batch& batch) { return student(batch.images) + randn({16, 10}, device); };
  HealingStep step(
      {{{of_critic}, [&](const Batch& batch) { return mean(softplus(critic(scores(batch).detach()))); }},
       {{of_student}, [&](const Batch& batch) { return mean(softplus(-critic(teacher(scores(batch))))); }}},
      loader);
  for (int i = 0; i < 24; ++i) step();
  step.finish();
  EXPECT_GT(of_student.status().updates(), 0);
  EXPECT_FALSE(teacher.promotions().empty());
  EXPECT_TRUE(is_the_same_on_all(student));
  EXPECT_TRUE(is_the_same_on_all(critic));
}

TEST_P(Ranks, AnOverflowOnOneSkipsTheStepOnAllAndNamesIt) {
  for (const std::string fault : {"inf:0:3@1", "nan:2.1:3:backward@1"}) {
    Sequential model = network(true, Precision::kFp16);
    AdamW optimizer(model, {.loss_scale = LossScaleOptions{.initial = 128}});
    std::vector<Skips> seen;
    const Progress end = train(
        model, optimizer, data, loss,
        {.max_steps = 6, .batch_size = 16, .blame_every_skip = true, .faults = {Fault::parse(fault)}, .group = group},
        {.on_skips = [&](const Skips& skips) { seen.push_back(skips); }});
    EXPECT_TRUE(is_the_same_on_all(model));
    EXPECT_TRUE(all_finite(model));
    EXPECT_EQ(end.status.loss_scale, Fault::parse(fault).pass == Pass::kForward ? 128 : 64);
    ASSERT_EQ(seen.size(), 1);
    EXPECT_EQ(seen[0].last_step, 3);
    EXPECT_THAT(seen[0].blame.value_or(Blame()).message(),
                testing::StartsWith("rank 1, " + Fault::parse(fault).layer + ", "));
  }
}

TEST_P(Ranks, TheSumDoesNotOverflowWhereTheMeanFits) {
  ToyModel model({{0}}, device);
  Sgd optimizer(model, {.lr = 0x1p-63F, .loss_scale = LossScaleOptions::fixed(0x1p64F)});
  optimizer.distribute(group);
  model.set_gradient(0, {0x1.8p63F});
  optimizer.accumulate(model.loss());
  optimizer.step();
  EXPECT_NEAR(model.weights[0].item(), -1.5, 1e-6);
}

TEST_P(Ranks, DrawMasksOfTheirOwnAndShareASetSmallerThanTheirBatches) {
  Sequential model(Linear(1, 64), Dropout());
  model.to(device, Precision::kFp32);
  Sgd optimizer(model);
  optimizer.distribute(group);
  const std::string mask = testing::PrintToString(model(Tensor::full({1, 1}, 1, DType::kFloat32, device)).values());
  EXPECT_EQ(std::ranges::count(group.gather(mask), mask), 1);

  SampleLoader few({3, [](int64_t, int64_t) { return Sample{Tensor::zeros({1}), Tensor::zeros({64})}; }}, device,
                   {4, false, 0, group.shard()});
  EXPECT_EQ(evaluate(model, few, mse_loss, group).images, 3);
}

TEST_P(Ranks, ADifferentModelAndOneRanksErrorReachAll) {
  Linear model(2, 64 + 64 * group.rank());
  model.to(device);
  EXPECT_TRUE(refuses([&] { Sgd(model).distribute(group); }, {"rank 0 has", "rank 1 has"}));
  EXPECT_TRUE(refuses([] { group.together([] { Tensor::zeros({-group.rank()}); }); }, {"rank 1: ", "-1"}));
}

TEST_P(Ranks, AllPromoteWhatOverflowsOnOne) {
  Sequential model(Linear(4, 4), Lambda([](const Tensor& h) { return tanh(h * h); }));
  model.to(device);
  Sgd optimizer(model, {.lr = 1e-3F, .loss_scale = LossScaleOptions{.initial = 8}});
  const float size = group.rank() == 1 ? 5000 : 1;
  const Samples rows{48, [&](int64_t, int64_t) { return Sample{Tensor::full({4}, size), Tensor::zeros({4})}; }};
  const Progress end = train(model, optimizer, rows, {}, mse_loss, {.max_steps = 4, .batch_size = 4, .group = group});
  EXPECT_EQ(end.status.updates(), 4);
  EXPECT_THAT(end.promoted, testing::ElementsAre(Promotion{"1", "multiply", Precision::kFp32, 1}));
  EXPECT_TRUE(is_the_same_on_all(model));
}

TEST_P(Ranks, EveryKindOfUpdateTakesTheMeanGradient) {
  ToyModel model({{0}, {0}, {1}}, device);
  const UpdateRule own =
      composed_rule("own", 0, [](ParameterUpdate& update) { update.weight = update.weight - update.gradient; });
  Optimizer optimizer(model, {{.of = [](const NamedTensor& parameter) { return parameter.name == "w0"; }, .rule = own},
                              {.rule = sgd_rule(), .lr = 1, .weight_decay = 0.5F},
                              {.rule = moving_average_rule(0.5F)}});
  optimizer.distribute(group);
  // The second parameter is reached on one rank alone, and the third on none.
  const Tensor loss_of_all = sum(model.weights[0]) * static_cast<float>(group.rank());
  optimizer.backward(group.rank() == 1 ? loss_of_all + sum(model.weights[1]) : loss_of_all);
  optimizer.step();
  const AveragedWeights averaged(optimizer);
  EXPECT_NEAR(model.weights[0].item(), -(group.size() - 1) / 2.0, 1e-6);
  EXPECT_NEAR(model.weights[1].item(), -1.0 / group.size(), 1e-6);
  EXPECT_EQ(model.weights[2].item(), 1);
}

TEST_P(Ranks, AShardedOptimizerGivesTheSameStateAndResumesOnAnyNumber) {
  const ExecutionScope repeatable({.deterministic = true});
  const std::vector<ParameterGroup> groups = {
      {.of = [](const NamedTensor& parameter) { return parameter.name == "2.3.weight"; }, .rule = muon_rule()},
      {.rule = adamw_rule(), .lr = 0.01F},
      {.rule = moving_average_rule(0.5F)}};
  // A layer thaws on the way, which moves the shards, and a fault on one rank skips a step.
  const auto run = [&](bool is_sharded, const Checkpoint* start, int64_t steps) {
    manual_seed(1);
    Sequential model = network(true, Precision::kFp16);
    Optimizer optimizer(model, groups, {1, LossScaleOptions{.initial = 128}, is_sharded ? group : Group()});
    TrainOptions options{.max_steps = steps,
                         .batch_size = 64,
                         .faults = {Fault::parse("inf:0:3@1")},
                         .group = group,
                         .validates_each_epoch = false};
    if (start != nullptr) options.resume_from = start->restore(model, optimizer);
    model.layer("0").freeze(start == nullptr);
    std::optional<Checkpoint> last;
    options.checkpoint_every = 2;
    train(model, optimizer, data, loss, options, {.on_checkpoint = [&](const Progress& progress) {
            if (group.rank() == 0 || progress.status.steps == steps) last.emplace(model, optimizer, progress.bookmark);
            model.layer("0").unfreeze();
          }});
    const int64_t kept = optimizer.moments()[0].numel();
    EXPECT_EQ(kept < model.parameter_count(), is_sharded);
    EXPECT_EQ(optimizer.status().skipped_steps, 1);
    return last.value_or(Checkpoint(model));
  };
  const Checkpoint plain = run(false, nullptr, 7);
  const Checkpoint half = run(true, nullptr, 4);
  EXPECT_EQ(run(true, nullptr, 7).tensors, plain.tensors);
  for (const bool is_sharded : {false, true})
    EXPECT_EQ(run(is_sharded, &half, 7).tensors.at("run/moment2/0.weight"), plain.tensors.at("run/moment2/0.weight"));
}

TEST_P(Ranks, AnUpdateThatOverflowsInOneShardIsSkippedInAll) {
  ToyModel model({{1}, {1}, {3e38F}}, device);
  Optimizer optimizer(model, {{.rule = sgd_rule(), .lr = 1e30F}}, {0, LossScaleOptions::none(), group});
  model.set_gradient(0, {1e-30F});
  for (const float gradient : {-1e8F, 0.0F}) {
    model.set_gradient(2, {gradient});
    optimizer.backward(model.loss());
    optimizer.step();
    EXPECT_EQ(optimizer.status().overflow, gradient != 0 ? Overflow::kUpdate : Overflow::kNone);
    EXPECT_NEAR(model.weights[0].item(), gradient != 0 ? 1 : 0, 1e-6);
    EXPECT_TRUE(refuses([&] { Checkpoint(model, optimizer); }, {"consolidate()"}));
    optimizer.consolidate();
    EXPECT_TRUE(Checkpoint(model, optimizer).has_optimizer());
  }
}

TEST_P(Ranks, StartTheirStepOverTogether) {
  Linear model(4, 2);
  model.to(device, Precision::kFp32);
  Optimizer optimizer(model, {{.rule = adamw_rule()}}, {.sharded_over = group});
  const std::array inputs = {Tensor::full({1, 4}, 1, DType::kFloat32, device),
                             Tensor::full({3, 4}, 2, DType::kFloat32, device)};
  size_t form = 0;
  int plain_runs = 0;
  CapturedStep step(device, [&] {
    plain_runs += capturing() ? 0 : 1;
    optimizer.backward(mean(model(inputs.at(form))));
    optimizer.step();
  });
  Module::HookHandle hook;
  for (int i = 0; i < 12; ++i) {
    if (group.rank() == 1 && i == 3) hook = model.on_output([](const Tensor& y) { return y; });
    if (group.rank() == 0 && i == 11) step.release();
    form = group.rank() == 0 && (i == 6 || i == 8 || i == 10) ? 1 : 0;
    step(form);
  }
  EXPECT_EQ(plain_runs, 4);
  EXPECT_EQ(optimizer.status().updates(), 12);
  EXPECT_TRUE(is_the_same_on_all(model));
}

TEST_P(Ranks, ShareTheirFp8ScalesAndSkipTogetherWhenOneClips) {
  if (!supports(device, Precision::kFp8)) GTEST_SKIP() << "this GPU has no FP8";
  Sequential model(Linear(16, 16));
  model.to(device);
  model.set_precision(Precision::kFp8);
  Sgd optimizer(model, {.lr = 1e-3F, .loss_scale = LossScaleOptions::none()});
  optimizer.distribute(group);
  for (int step = 1; step <= 6; ++step) {
    const float size = group.rank() != 1 ? 1 : step >= 5 ? 100 : 1.25F;
    optimizer.backward(mean(model(Tensor::full({4, 16}, size, DType::kFloat32, device))));
    optimizer.step();
    EXPECT_EQ(optimizer.status().overflow, step == 5 ? Overflow::kFp8Scale : Overflow::kNone) << step;
  }
  const std::vector<uint8_t> bytes = Checkpoint(model, optimizer).tensors.at("run/fp8/0/linear").bytes;
  EXPECT_THAT(group.gather({bytes.begin(), bytes.end()}), testing::Each(std::string(bytes.begin(), bytes.end())));
  EXPECT_TRUE(is_the_same_on_all(model));
}

}  // namespace
}  // namespace mezzo
