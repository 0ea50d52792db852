#include <gmock/gmock.h>

#include "mezzo/framework/module/model_state.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

using testing::HasSubstr;

class Fp8Training : public OnDeviceWithFp8 {
 protected:
  static constexpr int64_t kRows = 32;

  // It is too small to gain from FP8, so that takes an override.
  Sequential network(Precision precision = Precision::kFp8) const {
    manual_seed(4);
    Sequential model(Linear(16, 32), Lambda(tanh), Linear(32, 16));
    model.to(device);
    model.set_precision(Op::kLinear, precision);
    return model;
  }

  // The inputs of each step, from 1, are multiplied by its gain.
  Progress run(Module& model, Optimizer& optimizer, int64_t steps, const std::function<float(int64_t)>& gain,
               TrainOptions options = {}) {
    const Samples samples{kRows, [&](int64_t index, int64_t epoch) {
                            const Tensor row = select(inputs, 0, index);
                            return Sample{row * gain(epoch + 1), row * 0.5F};
                          }};
    options.epochs = steps;
    options.batch_size = kRows;
    return train(model, optimizer, samples, {}, mse_loss, options,
                 {.on_skips = [&](const Skips& each) { skips.push_back(each); },
                  .on_healing = [&](const Healing& healing) { healings.push_back(healing.message()); }});
  }

  static float steady(int64_t) { return 1; }

  const Tensor inputs = (manual_seed(3), random_normal({kRows, 16}));
  const AdamWOptions adam{.lr = 0.01F, .loss_scale = LossScaleOptions{.initial = 1024}};
  std::vector<Skips> skips;
  std::vector<std::string> healings;
};
MEZZO_RUN_ON(Fp8Training, "cpu", "cuda");

TEST_P(Fp8Training, LearnsFromItsFirstStepWhateverTheInputsSize) {
  for (const float size : {1e-3F, 1.0F, 1e3F}) {
    std::vector<double> losses;
    for (const Precision precision : {Precision::kFp16, Precision::kFp8}) {
      Sequential model = network(precision);
      const Tensor first = model.parameters()[0].tensor.detach();
      first.copy_from(first / size);
      Sgd optimizer(model, {.lr = 0.5F, .loss_scale = LossScaleOptions::fixed(16)});
      model.layer("0").freeze(size != 1);
      const Progress end = run(model, optimizer, 40, [&](int64_t) { return size; });
      EXPECT_EQ(end.status.skipped_steps, 0);
      EXPECT_LT(end.loss, end.status.first_loss / 4);
      losses.push_back(end.loss);
    }
    EXPECT_NE(losses[1], losses[0]);
    EXPECT_NEAR(losses[1], losses[0], 0.05 * losses[0]) << size;
  }
}

TEST_P(Fp8Training, AFrozenWeightIsKeptInEightBitsAloneAndFollowsEachWrite) {
  constexpr int64_t kWidth = 512;
  const Tensor x = inputs.to(device);
  std::vector<std::vector<float>> losses;
  for (const bool fuses : {false, true}) {
    const ExecutionScope execution({.deterministic = true, .fuse = fuses});
    manual_seed(4);
    Sequential model(Linear(16, kWidth), LayerNorm(kWidth), Linear(kWidth, kWidth));
    model.layer("2").freeze();
    model.to(device, Precision::kFp8);
    model.set_precision(Op::kLinear, Precision::kFp8);
    Sgd optimizer(model, {.lr = 0.1F, .loss_scale = LossScaleOptions::fixed(1024)});
    const int64_t before = memory_use(device).current;
    CapturedStep step(device, [&] {
      optimizer.backward(mean(pow(model(x), 2)));
      optimizer.step();
    });
    const Tensor frozen = model.parameters()[4].tensor.detach();
    losses.emplace_back();
    for (int i = 0; i < 20; ++i) {
      step();
      losses.back().push_back(optimizer.status().loss);
      if (i == 0) {
        EXPECT_EQ((memory_use(device).current - before) / (kWidth * kWidth), fuses ? 1 : 2);
      }
      if (i % 4 == 3) frozen.copy_from(random_uniform(frozen.shape(), -0.05F, 0.05F));
    }
    EXPECT_EQ(optimizer.status().skipped_steps, 0);
  }
  for (size_t i = 0; i < losses[0].size(); ++i) EXPECT_NEAR(losses[1][i], losses[0][i], 2e-3 * losses[0][i]) << i;
}

TEST_P(Fp8Training, AJumpOrACollapseCostsOneStepAndIsBlamed) {
  for (const float jump : {100.0F, 1e-4F}) {
    Sequential model = network();
    AdamW optimizer(model, adam);
    skips.clear();
    const Progress end = run(model, optimizer, 12, [&](int64_t step) { return step >= 6 ? jump : 1; });
    EXPECT_EQ(end.status.skipped_steps, 1);
    EXPECT_EQ(end.status.loss_scale, 1024);
    ASSERT_EQ(skips.size(), 1);
    EXPECT_EQ(skips[0].last_step, 6);
    const Blame blame = skips[0].blame.value_or(Blame());
    EXPECT_EQ(blame.cause, Cause::kFp8Scale);
    EXPECT_NEAR(blame.magnitude / blame.expected_magnitude, jump, jump / 100);
    EXPECT_THAT(blame.message(), HasSubstr("0, forward (linear): the largest value of its input"));
    EXPECT_THAT(blame.message(), HasSubstr(jump > 1 ? "was clipped" : "fell below"));
  }
}

TEST_P(Fp8Training, AClippedGradientChangesNothingAndNanIsNotClipped) {
  Sequential model = network();
  AdamW optimizer(model, adam);
  const Tensor x = inputs.to(device);
  const auto step = [&](float loss_factor, const Tensor& input) {
    optimizer.backward(mse_loss(model(input), x) * loss_factor);
    optimizer.step();
    return optimizer.status().overflow;
  };
  for (int i = 0; i < 3; ++i) step(1, x);
  const StateSnapshot before(model, optimizer);
  const Checkpoint saved(model, optimizer);
  EXPECT_EQ(step(1, Tensor::full(x.shape(), kInf, DType::kFloat16, device)), Overflow::kForward);
  EXPECT_TRUE(Checkpoint(model, optimizer).tensors.at("run/fp8/0/linear") == saved.tensors.at("run/fp8/0/linear"));
  EXPECT_EQ(step(100, x), Overflow::kFp8Scale);
  EXPECT_THAT(StateSnapshot(model, optimizer).differences(before), testing::IsEmpty());
  EXPECT_EQ(step(100, x), Overflow::kNone);
}

// Layers of one input would share its cast when fused, and so count it less often.
class GatedLayer : public Module {
 public:
  Tensor forward(const Tensor& x) override { return silu(gate_(x)) * up_(tanh(x)); }

 private:
  Module& gate_ = add("gate", Linear(32, 144, {.bias = false}));
  Module& up_ = add("up", Linear(32, 144, {.bias = false}));
};

// With trusted scales, the kernels that make a tensor write it in FP8 themselves.
TEST_P(Fp8Training, FusingHidesNoClipping) {
  const auto observe = [&](bool fuse, float jump, bool is_gated) {
    const ExecutionScope execution({.deterministic = true, .fuse = fuse});
    manual_seed(4);
    Sequential model(Linear(16, 32), LayerNorm(32));
    model.append(is_gated ? Sequential(GatedLayer()) : Sequential(Linear(32, 144), Lambda(gelu)));
    model.append(Linear(144, 16));
    model.to(device);
    model.set_precision(Op::kLinear, Precision::kFp8);
    Sgd optimizer(model, {.lr = 0, .loss_scale = LossScaleOptions::fixed(256)});
    const Tensor x = random_normal({131, 16}).to(device);
    for (int i = 0; i < 2; ++i) {
      optimizer.backward(mse_loss(model(x), x));
      optimizer.step();
    }
    model.layer("1").parameters()[0].tensor.fill(jump);
    optimizer.backward(mse_loss(model(x), x) * (jump * jump));
    std::vector<std::vector<float>> seen = {model.store()->fp8->amaxes.values()};
    for (const NamedTensor& parameter : model.parameters()) seen.push_back(grad(parameter.tensor).values());
    return seen;
  };
  for (const auto& [jump, is_gated] : {std::pair{1.0F, false}, {8.0F, false}, {1.0F, true}, {4.0F, true}}) {
    const auto fused = observe(true, jump, is_gated);
    const auto plain = observe(false, jump, is_gated);
    int clipped_tensors = 0;
    for (size_t i = 0; i < plain[0].size(); ++i) {
      EXPECT_NEAR(fused[0][i], plain[0][i], i % 3 == 2 ? 0 : 0.01 * plain[0][i]) << i;
      if (i % 3 == 1 && plain[0][i] > 0) ++clipped_tensors;
    }
    // The norm's result, the activation, and the gradients of at least the last two products.
    EXPECT_TRUE(jump == 1 ? clipped_tensors == 0 : clipped_tensors >= 4) << clipped_tensors;
    for (size_t i = 1; i < plain.size(); ++i) EXPECT_TRUE(is_close_overall(fused[i], plain[i], 0.01)) << i;
  }
}

TEST_P(Fp8Training, ASiteThatKeepsFailingGoesBackToFp16AndCanWidenFurther) {
  const auto spiky = [](int64_t step) { return step == 50 ? 1.2e4F : step % 8 == 0 ? 100.0F : 1; };
  Sequential model = network();
  model.layer("2").set_precision(Op::kLinear, Precision::kFp16);
  model.parameters()[0].tensor.fill(1);
  AdamW optimizer(model, {.lr = 1e-4F, .loss_scale = LossScaleOptions{.initial = 16}});
  const Progress early = run(model, optimizer, 40, spiky);
  EXPECT_EQ(early.status.skipped_steps, 2);
  EXPECT_THAT(early.promoted, testing::ElementsAre(Promotion{"0", "linear", Precision::kFp16, 24}));
  EXPECT_THAT(healings,
              testing::ElementsAre(HasSubstr("FP8 scale's range once more; from now on it runs 0 linear in fp16")));
  const Progress end = run(model, optimizer, 50, spiky, {.resume_from = early.bookmark});
  EXPECT_THAT(end.promoted, testing::Contains(Promotion{"0", "linear", Precision::kBf16, 50}));

  Sequential unhealed = network();
  AdamW other(unhealed, adam);
  EXPECT_THAT(run(unhealed, other, 40, spiky, {.on_overflow = OnOverflow::kSkip}).promoted, testing::IsEmpty());
}

TEST_P(Fp8Training, ResumesWithItsScalesAndMovesBetweenModes) {
  const ExecutionScope execution({.deterministic = true});
  const auto gain = [](int64_t step) { return step >= 6 ? 100.0F : 1; };
  Sequential whole = network();
  AdamW of_whole(whole, adam);
  const Bookmark bookmark = run(whole, of_whole, 5, gain).bookmark;
  const ScratchFolder folder;
  Checkpoint(whole, of_whole, bookmark).save(folder.path("file"));
  run(whole, of_whole, 10, gain, {.resume_from = bookmark});

  Checkpoint file = Checkpoint::load(folder.path("file"));
  Sequential resumed = network();
  AdamW of_resumed(resumed, adam);
  file.restore(resumed, of_resumed);
  EXPECT_TRUE(Checkpoint(resumed, of_resumed, bookmark).tensors == file.tensors);  // before any step
  EXPECT_EQ(run(resumed, of_resumed, 10, gain, {.resume_from = file.restore(resumed, of_resumed)}).status.skipped_steps,
            1);
  EXPECT_TRUE(Checkpoint(resumed, of_resumed).tensors == Checkpoint(whole, of_whole).tensors);

  Sequential in_fp16 = network(Precision::kFp16);
  AdamW of_fp16(in_fp16, adam);
  const Progress middle = run(in_fp16, of_fp16, 10, gain, {.resume_from = file.restore(in_fp16, of_fp16)});
  const Bookmark back = Checkpoint(in_fp16, of_fp16, middle.bookmark).restore(resumed, of_resumed);
  EXPECT_EQ(run(resumed, of_resumed, 15, steady, {.resume_from = back}).status.updates(), 15);

  file.set("run/fp8/2/linear", Tensor::full({3, 3}, kNan));
  EXPECT_TRUE(refuses([&] { file.restore(resumed, of_resumed); }, {"run/fp8/2/linear", "damaged"}));
}

TEST_P(Fp8Training, InferenceMeasuresEachTensorAndSoClipsNothing) {
  Sequential model = network();
  AdamW optimizer(model, adam);
  run(model, optimizer, 5, steady);
  const Tensor large = (inputs * 1000).to(device);
  const NoGrad no_grad;
  const Tensor outputs = model.layer("0")(large);
  model.set_precision(Op::kLinear, Precision::kFp32);
  EXPECT_TRUE(is_close_overall(outputs.values(), model.layer("0")(large).values(), 0.06));
}

TEST_P(Fp8Training, TheReportShowsWhatEachFormatLoses) {
  Sequential model = network();
  AdamW optimizer(model, adam);
  run(model, optimizer, 5, steady);
  std::vector<float> values(kRows * 16, 1);
  std::fill_n(values.begin(), 64, 20);           // beyond E4M3's headroom alone
  std::fill_n(values.begin() + 64, 128, 1e-6F);  // below E4M3's range alone
  const Tensor x = Tensor::from_values(values, inputs.shape(), DType::kFloat32, device);
  const NumericsReport report = measure_numerics(model, [&] { return mean(model(x)); });
  ASSERT_EQ(report.fp8.size(), 6);
  const Fp8Numerics& input = report.fp8.front();
  EXPECT_EQ(std::tie(input.layer, input.tensor, input.format), std::tuple("0", "input", "e4m3"));
  EXPECT_EQ(std::tie(input.e4m3.clipped, input.e4m3.flushed), std::tuple(0.125, 0.25));
  EXPECT_EQ(std::tie(input.e5m2.clipped, input.e5m2.flushed), std::tuple(0, 0));
  EXPECT_EQ(std::tie(report.fp8.back().tensor, report.fp8.back().format), std::tuple("gradient", "e5m2"));
  EXPECT_EQ(run(model, optimizer, 1, steady).status.skipped_steps, 0);  // the report left no trace
}

TEST_P(Fp8Training, SitesSayWhatStaysIn16Bits) {
  Sequential model(Conv2d(1, 1024, 1), Linear(1024, 1024), Linear(1024, 16), Linear(16, 10), Linear(10, 240),
                   Linear(240, 4400));
  model.to(device, Precision::kFp8);
  model.layer("3").set_precision(Precision::kFp8);
  const NoGrad no_grad;
  model(Tensor::zeros({1, 32, 32, 1}, DType::kFloat32, device));
  std::map<std::string, std::string> reasons;
  for (const Site& site : model.sites()) {
    if (site.op == "linear" || site.op == "conv2d") reasons[site.layer] = site.fp8 ? "fp8" : site.why_not_fp8;
  }
  EXPECT_THAT(reasons, testing::ElementsAre(testing::Pair("0", HasSubstr("only linear")), testing::Pair("1", "fp8"),
                                            testing::Pair("2", HasSubstr("too small")),
                                            testing::Pair("3", HasSubstr("multiples of 16")), testing::_,
                                            testing::Pair("5", "fp8")));
}

}  // namespace
}  // namespace mezzo
