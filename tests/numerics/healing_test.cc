#include <gmock/gmock.h>
#include <cmath>
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

using testing::HasSubstr;

MEZZO_DEVICE_SUITE(Heals);

Tensor norm_by_hand(const Tensor& h) { return h * exp(log(mean_along(h * h, -1, true) + 1e-6F) * -0.5F); }

// The target is the input's direction.
Samples directions(int64_t count, float deviation) {
  const Tensor inputs = random_normal({count, 8}, deviation);
  return {count, [inputs, targets = rms_norm(inputs)](int64_t index, int64_t) {
            return Sample{select(inputs, 0, index), select(targets, 0, index)};
          }};
}

Sequential normed_network(Device device, Precision precision = Precision::kFp16) {
  manual_seed(2);
  Sequential model(Linear(8, 16), Lambda(norm_by_hand), Linear(16, 8));
  model.to(device, precision);
  return model;
}

std::vector<std::string> places(const std::vector<Promotion>& promotions) {
  std::vector<std::string> all;
  all.reserve(promotions.size());
  for (const Promotion& site : promotions)
    all.push_back(site.layer + " " + site.op + " " + std::string(name_of(site.precision)));
  return all;
}

std::string wide_product(Device device) { return supports(device, Precision::kBf16) ? "bf16" : "fp32"; }

TEST_P(Heals, ANormThatIsWrittenByHand) {
  const Samples training = directions(512, 500);
  const Samples held_out = directions(64, 500);
  std::vector<std::string> lines;
  const auto run = [&](Sequential& model, OnOverflow action) {
    AdamW optimizer(
        model, {.lr = 0.01F, .schedule = {Decay::kCosine, 0, 320}, .loss_scale = LossScaleOptions{.initial = 1024}});
    return train(model, optimizer, training, held_out, mse_loss,
                 {.epochs = 20, .batch_size = 32, .on_overflow = action},
                 {.on_healing = [&](const Healing& healing) { lines.push_back(healing.message()); }});
  };
  Sequential exact = normed_network(device, Precision::kFp32);
  Sequential model = normed_network(device);
  const double fp32_error = run(exact, OnOverflow::kPromote).validation.loss;
  const Progress end = run(model, OnOverflow::kPromote);
  EXPECT_LT(fp32_error, 0.02);
  EXPECT_NEAR(end.validation.loss, fp32_error, 0.02 * fp32_error);
  EXPECT_EQ(end.status.updates(), 320);
  EXPECT_THAT(places(end.promoted), testing::ElementsAre("1 multiply fp32"));
  EXPECT_THAT(lines, testing::ElementsAre(HasSubstr("step 1 overflowed FP16; from now on it runs 1 multiply in fp32")));

  const ScratchFolder folder;
  Checkpoint(model).save(folder.path("file"));
  Sequential loaded = normed_network(device);
  Checkpoint::load(folder.path("file")).restore(loaded);
  EXPECT_EQ(loaded.promotions(), end.promoted);
  SampleLoader loader(held_out, device, {32, false});
  EXPECT_EQ(evaluate(loaded, loader, mse_loss).widened_batches, 0);

  Sequential unhealed = normed_network(device);
  EXPECT_TRUE(refuses<Diverged>([&] { run(unhealed, OnOverflow::kSkip); },
                                {"1, forward (multiply)", R"(model.layer("1").set_precision(Precision::kFp32))"}));
  Sequential advised = normed_network(device);
  advised.layer("1").set_precision(Precision::kFp32);
  EXPECT_EQ(run(advised, OnOverflow::kSkip).status.skipped_steps, 0);
  if (!supports(device, Precision::kBf16)) return;
  Sequential in_bf16 = normed_network(device, Precision::kBf16);
  EXPECT_EQ(run(in_bf16, OnOverflow::kSkip).status.skipped_steps, 0);
}

TEST_P(Heals, ALoopOfOnesOwnEndsWhereTrainDoes) {
  const ExecutionScope execution({.deterministic = true});
  // Large rows begin in the third epoch, while a GPU's host is many steps ahead.
  Samples data = directions(64, 1);
  data.read = [small = data.read](int64_t index, int64_t epoch) {
    const Sample sample = small(index, epoch);
    return Sample{sample.input * (epoch < 2 ? 1.0F : 500.0F), sample.target};
  };
  const AdamWOptions options{.loss_scale = LossScaleOptions{.initial = 64}};
  Sequential trained = normed_network(device);
  AdamW first(trained, options);
  train(trained, first, data, {}, mse_loss, {.epochs = 25, .batch_size = 16});

  Sequential model = normed_network(device);
  AdamW second(model, options);
  SampleLoader loader(data, device, {16});
  int healings = 0;
  HealingStep step(
      model, second, loader, [&](const Batch& batch) { return mse_loss(model(batch.images), batch.labels); },
      [&](const Healing&) { ++healings; });
  for (int i = 0; i < 100; ++i) step();
  EXPECT_EQ(step.finish().updates(), 100);
  EXPECT_EQ(healings, 1);
  ASSERT_EQ(model.promotions().size(), 1);
  EXPECT_EQ(model.promotions()[0].step, 9);
  EXPECT_EQ(StateSnapshot(model, second).differences({trained, first}), std::vector<std::string>());
}

class Residual : public Module {
 public:
  Linear& branch = add("branch", Linear(8, 8));
  RmsNorm& norm = add("norm", RmsNorm(8));
  Linear& head = add("head", Linear(8, 8));

 private:
  Tensor forward(const Tensor& x) override {
    const Tensor narrow = cast(x, DType::kFloat16);
    return head(norm(narrow + branch(narrow) + narrow));
  }
};

TEST_P(Heals, AValueStaysWideUpToTheNormAndNoFurther) {
  Residual model;
  model.to(device);
  model.branch.weight.copy_from(random_normal({8, 8}, 100));
  Sgd sgd(model, {.loss_scale = LossScaleOptions{.initial = 64}});
  const Progress end = train(model, sgd, directions(64, 500), {}, mse_loss, {.batch_size = 16});
  EXPECT_EQ(end.status.updates(), 4);
  EXPECT_THAT(places(end.promoted), testing::Contains("branch linear " + wide_product(device)));
  for (const Site& site : model.sites()) {
    if (site.layer == "head") {
      EXPECT_EQ(site.input, DType::kFloat16);
    }
  }
}

class TwoScales : public Module {
 public:
  Linear& loud = add("loud", Linear(8, 8));
  Linear& faint = add("faint", Linear(8, 8));

 private:
  Tensor forward(const Tensor& x) override { return loud(x) + cast(faint(x), DType::kFloat32) * 1e-13F; }
};

TEST_P(Heals, GradientsThatFlushAtTheLargestScale) {
  const Samples data = directions(64, 1);
  const auto movement = [&](Precision precision, OnOverflow action, const std::vector<std::string>& promoted) {
    manual_seed(3);
    TwoScales model;
    model.to(device, precision);
    const Tensor start = model.faint.weight.clone();
    AdamW optimizer(model, {.epsilon = 1e-18F, .weight_decay = 0});
    EXPECT_EQ(
        places(train(model, optimizer, data, {}, mse_loss, {.epochs = 10, .batch_size = 16, .on_overflow = action})
                   .promoted),
        promoted);
    return sum(abs(model.faint.weight - start)).item();
  };
  const float exact = movement(Precision::kFp32, OnOverflow::kPromote, {});
  EXPECT_EQ(movement(Precision::kFp16, OnOverflow::kSkip, {}), 0);
  EXPECT_NEAR(movement(Precision::kFp16, OnOverflow::kPromote, {"faint linear " + wide_product(device)}), exact,
              0.15 * exact);
}

TEST_P(Heals, NothingForBadDataWhichLeavesTheScaleAlone) {
  for (const float bad : {kNan, kInf, 1e6F}) {
    Samples data = directions(512, 1);
    data.read = [bad, clean = data.read](int64_t index, int64_t epoch) {
      const Sample sample = clean(index, epoch);
      if (index == 137) sample.input.view({1}).fill(bad);
      return sample;
    };
    Sequential model(Linear(8, 8), Lambda(sigmoid));
    model.to(device);
    AdamW optimizer(model);
    std::vector<std::string> messages;
    const Progress end = train(model, optimizer, data, {}, mse_loss, {.epochs = 20, .batch_size = 64},
                               {.on_skips = [&](const Skips& skips) {
                                 if (skips.blame) messages.push_back(skips.blame->message());
                               }});
    EXPECT_EQ(end.status.skipped_steps, 20);
    EXPECT_EQ(end.status.loss_scale, 65536);
    EXPECT_THAT(end.promoted, testing::IsEmpty());
    EXPECT_THAT(messages, testing::AllOf(testing::Not(testing::IsEmpty()), testing::Each(HasSubstr("sample 137"))));
  }
}

TEST_P(Heals, NothingForBadWeightsOrAnInjectedFault) {
  for (const bool injected : {true, false}) {
    Sequential model = normed_network(device);
    if (!injected) model.parameters()[0].tensor.fill(1e5);
    AdamW optimizer(model);
    TrainOptions options{.epochs = 10, .batch_size = 16};
    if (injected) options.faults = {Fault::parse("-inf:1:1-100")};
    EXPECT_TRUE(refuses<Diverged>([&] { train(model, optimizer, directions(64, 1), {}, mse_loss, options); },
                                  {"16 skipped in a row", injected ? "injected" : "the weights reach"}));
    EXPECT_THAT(model.promotions(), testing::IsEmpty());
  }
}

TEST_P(Heals, InferenceRunsAnOverflowedPassAgain) {
  Sequential exact = normed_network(device, Precision::kFp32);
  Sequential model = normed_network(device);
  const Tensor large = random_normal({4, 8}, 500).to(device);
  const Inference result = infer(model, large);
  EXPECT_TRUE(result.widened);
  EXPECT_TRUE(has_values(result.outputs, exact(large).values()));
  EXPECT_FALSE(infer(model, large / 500).widened);
  EXPECT_TRUE(refuses<Diverged>([&] { infer(model, large * kNan); }, {"not finite", "input data"}));

  SampleLoader loader(directions(40, 500), device, {16, false});
  const Evaluation evaluation = evaluate(model, loader, mse_loss);
  EXPECT_EQ(evaluation.widened_batches, 3);
  EXPECT_EQ(evaluation.loss, evaluate(exact, loader, mse_loss).loss);
  EXPECT_THAT(measure_numerics(model, [&] { return mean(model(large)); }).layers_at_risk(),
              testing::IsSupersetOf({"1", "2"}));
}

TEST_P(Heals, TheReportPairsRowsWhereALayerCasts) {
  Sequential model(Lambda([](const Tensor& x) { return cast(x, DType::kFloat16); }), Linear(8, 8),
                   Lambda([](const Tensor& x) { return cast(x, DType::kFloat32); }), Linear(8, 8));
  model.to(device);
  const Tensor x = random_normal({4, 8}).to(device);
  EXPECT_TRUE(matches_fp32(model, [&] { return mse_loss(model(x), x); }, {.gradients = 0.01}));
}

}  // namespace
}  // namespace mezzo
