// A step covers every model that it runs.

#include <gmock/gmock.h>

#include <random>

#include <set>
#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/testing.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/on_device_and_path.h"
#include "mezzo/tests/support/parts.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

MEZZO_PATH_SUITE(SeveralModels);
MEZZO_DEVICE_SUITE(SeveralParts);

// One weight, and a buffer that follows the mean of its input.
struct OneWeight : Module {
  OneWeight(float value, Device device, Precision precision = Precision::kFp32)
      : weight(add_parameter("weight", Tensor::full({1, 1}, value))) {
    to(device, precision);
  }

  Tensor forward(const Tensor& x) override {
    seen.copy_from(seen * 0.5F + mean(x.detach()));
    return linear(x, weight);
  }

  Tensor weight;
  Tensor seen = add_buffer("seen", Tensor::zeros({}));
};

constexpr LossScaleOptions kModestScale{.initial = 1024};

TEST_P(SeveralModels, EachOptimizerGetsItsOwnLossAlone) {
  for (const Precision precision : {Precision::kFp32, Precision::kFp16}) {
    OneWeight g(2, device, precision);
    OneWeight d(3, device);
    Sgd of_g(g, {.lr = 0, .loss_scale = kModestScale});
    Sgd of_d(d, {.lr = 0.1F});
    const Tensor x = filled({1, 1}, 1);
    const auto step = as_step([&] {
      of_g.backward(-sum(d(g(x))));
      of_g.step();
      of_d.backward(sum(d(x)));
      of_d.step();
    });
    for (const float expected : {2.9F, 2.8F, 2.7F}) {
      step();
      EXPECT_FLOAT_EQ(d.weight.item(), expected);
    }
  }
}

TEST_P(SeveralModels, ASkipChangesNoModelAndNoLaterStep) {
  OneWeight g(2, device, Precision::kFp16);
  OneWeight d(3, device);
  OneWeight teacher(4, device);
  OneWeight bystander(5, device);
  Sgd of_g(g, {.lr = 1e-3F, .loss_scale = kModestScale});
  Sgd of_d(d, {.lr = 1e-3F});
  const Tensor x = filled({1, 1}, 1);
  const auto step = as_step([&] {
    bystander(x);
    of_g.backward(sum(d(g(x)) + teacher(x).detach()));
    of_g.step();
  });
  for (const float value : {1.0F, 1.0F, kNan, 1.0F, 1e5F}) {
    x.fill(value);
    const std::array before = {StateSnapshot(d), StateSnapshot(teacher), StateSnapshot(bystander)};
    EXPECT_EQ(static_cast<bool>(skips_cleanly(g, of_g, step)), value != 1);
    for (size_t i = 0; const Module* other : {&d, &teacher, &bystander})
      EXPECT_EQ(before[i++].differences(StateSnapshot(*other)).empty(), value != 1);
    EXPECT_FALSE(skips_step(of_d, [&] {
      of_d.backward(sum(d(filled({1, 1}, 1))));
      of_d.step();
    }));
  }
}

TEST_P(SeveralModels, ExaminingABatchChangesNoOtherModel) {
  OneWeight student(2, device);
  OneWeight teacher(3, device);
  const BatchLoss loss = [&] { return sum(teacher(student(filled({1, 1}, 1)))); };
  EXPECT_TRUE(keeps_state(teacher, [&] {
    EXPECT_TRUE(gradients_are_right(student, loss));
    EXPECT_TRUE(all_finite(student, loss));
    EXPECT_TRUE(matches_fp32(student, loss));
  }));
  EXPECT_TRUE(has_values(grad(teacher.weight), {0}));
}

TEST_P(SeveralModels, AnOutputThatTwoStepsShareBelongsToTheLaterOne) {
  OneWeight g(2, device, Precision::kFp16);
  OneWeight d(3, device);
  Sgd of_g(g, {.loss_scale = LossScaleOptions::fixed(0x1p30F)});
  Sgd of_d(d);
  const auto step = as_step([&] {
    const Tensor fake = g(filled({1, 1}, 1));
    of_d.backward(sum(d(fake.detach())));
    of_d.step();
    of_g.backward(sum(d(fake)));
    of_g.step();
  });
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(skips_cleanly(g, of_g, step));
  EXPECT_EQ(of_d.status().updates(), 3);
}

// Several forward passes, of which one may hide an overflow, and their backward passes in any order.
TEST_P(SeveralModels, AnOverflowSkipsTheStepInAnyOrderOfBackward) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 12; ++trial) {
    Sequential g(Linear(4, 4), Lambda([](const Tensor& x) { return tanh(x * 1000); }));
    Sequential d(Linear(4, 4), BatchNorm(4), Linear(4, 1));
    g.to(device);
    d.to(device);
    Sgd of_d(d, {.lr = 1e-3F, .loss_scale = LossScaleOptions::fixed(1)});
    std::vector<Tensor> inputs(3);
    for (Tensor& input : inputs) input = random_normal({3, 4}).to(device);
    std::vector<size_t> order = {0, 1, 2};
    std::ranges::shuffle(order, random);
    const bool critic_runs_late = random() % 2 == 0;
    const auto step = as_step([&] {
      std::vector<Tensor> results;
      results.reserve(inputs.size());
      for (const Tensor& input : inputs)
        results.push_back(critic_runs_late ? g(input).detach() : mean(d(g(input).detach())));
      for (const size_t i : order) of_d.backward(critic_runs_late ? mean(d(results[i])) : results[i]);
      of_d.step();
    });
    for (int i = 0; i < 2; ++i) EXPECT_FALSE(skips_step(of_d, step));
    const Tensor& spoilt = inputs[random() % 3];
    spoilt.copy_from(spoilt * 5000);
    EXPECT_TRUE(skips_cleanly(d, of_d, step)) << trial;
    spoilt.copy_from(spoilt / 5000);
    EXPECT_FALSE(skips_step(of_d, step));
  }
}

TEST_P(SeveralParts, AnOverflowStaysWithTheValuesThatItSpoilt) {
  OneWeight g(1000, device, Precision::kFp16);
  OneWeight d(3, device);
  Sgd of_d(d, {.lr = 0});
  const Tensor sound = tanh(g(Tensor::full({1, 1}, 1, DType::kFloat32, device))).detach();
  const auto skips_on = [&](const Tensor& input) -> bool {
    return skips_step(of_d, [&] {
      of_d.backward(sum(d(input)));
      of_d.step();
    });
  };
  EXPECT_FALSE(skips_on(sound));
  const Tensor spoilt = tanh(g(sound * 1000)).detach();
  for (int i = 0; i < 3; ++i) {
    EXPECT_TRUE(skips_on(spoilt));
    EXPECT_FALSE(skips_on(sound));
  }
}

TEST_P(SeveralModels, AGradientKnowsItsScale) {
  for (const bool plain_comes_first : {true, false}) {
    OneWeight model(2, device, Precision::kFp16);
    Sgd sgd(model, {.lr = 0.125F, .loss_scale = kModestScale});
    const Tensor x = require_grad(filled({1, 1}, 1));
    const auto step = as_step([&] {
      if (plain_comes_first) backward(sum(model(x)));
      sgd.backward(sum(model(x)));
      if (!plain_comes_first) backward(sum(model(x)));
      sgd.step();
    });
    for (int i = 0; i < 3; ++i) step();
    EXPECT_EQ(model.weight.item(), 1.25F);
    EXPECT_EQ(grad(x).item(), 2 * (2 + 1.75F + 1.5F));
    backward(sum(model(x)));
    step();
    EXPECT_EQ(model.weight.item(), 0.875F);
  }
}

TEST_P(SeveralParts, BackwardNamesAnOpWhoseInputHasChanged) {
  const Tensor x = Tensor::full({1, 1}, 1, DType::kFloat32, device);
  const Tensor w = require_grad(Tensor::full({1, 1}, 2, DType::kFloat32, device));
  const Tensor needs_x = sum(x * w);
  const Tensor does_not = sum(x + w);
  x.fill(5);
  EXPECT_TRUE(refuses([&] { backward(needs_x); }, {"multiply", "has changed"}));
  backward(does_not);
  EXPECT_TRUE(has_values(grad(w), {1}));

  for (const Precision precision : {Precision::kFp32, Precision::kFp16}) {
    OneWeight actor(2, device, precision);
    OneWeight critic(3, device, precision);
    Sgd of_actor(actor);
    Sgd of_critic(critic);
    const Tensor loss = sum(critic(actor(x)));
    of_critic.backward(sum(critic(x)));
    of_critic.step();
    EXPECT_TRUE(refuses([&] { of_actor.backward(loss); }, {"linear", "has changed"}));
  }
  const Tensor result = w * 2;
  result.fill(0);
  EXPECT_TRUE(refuses([&] { sum(result); }, {"scale", "changed in place"}));
}

TEST_P(SeveralParts, ModelsDrawTheirOwnMasks) {
  const auto masks = [&] {
    manual_seed(1);
    std::vector<std::vector<float>> all;
    const Tensor ones = Tensor::full({64}, 1, DType::kFloat32, device);
    for (int i = 0; i < 2; ++i) {
      Dropout model(0.5F);
      model.to(device);
      all.push_back(model(ones).values());
    }
    all.push_back(dropout(ones, 0.5F).values());
    return all;
  };
  const auto first = masks();
  EXPECT_EQ(std::set(first.begin(), first.end()).size(), 3);
  EXPECT_EQ(masks(), first);
}

TEST_P(SeveralModels, OneLossUpdatesOrSkipsSeveralOptimizersAsOne) {
  OneWeight encoder(2, device, Precision::kFp16);
  OneWeight decoder(3, device);
  Sgd first(decoder, {.lr = 0.125F, .loss_scale = kModestScale});
  Sgd second(encoder, {.lr = 0.25F, .loss_scale = LossScaleOptions::fixed(8)});
  const Tensor factor = filled({}, 1);
  const auto step = as_step([&] {
    backward({first, second}, sum(decoder(encoder(filled({1, 1}, 1))) * factor));
    first.step();
    second.step();
  });
  for (int i = 0; i < 2; ++i) step();
  EXPECT_EQ(encoder.weight.item(), 2 - 0.75F - 2.75F / 4);
  EXPECT_EQ(decoder.weight.item(), 2.75F - 1.25F / 8);
  factor.fill(1000);  // only the encoder's gradient overflows
  EXPECT_TRUE(keeps_state(encoder, second, [&] { EXPECT_TRUE(skips_cleanly(decoder, first, step)); }));
  EXPECT_EQ(first.status().loss_scale, 512);
  EXPECT_EQ(second.status().skipped_steps, 1);
  EXPECT_TRUE(refuses([&] { backward({first, Sgd(decoder)}, sum(decoder(filled({1, 1}, 1)))); }, {"two", "weight"}));
}

Samples noise_rows(int64_t count) {
  return {count, [all = random_normal({count, 8})](int64_t index, int64_t) {
            return Sample{select(all, 0, index), select(all, 0, index)};
          }};
}

TEST_P(SeveralParts, AFrozenTeacherHealsAndIsNamed) {
  for (const OnOverflow action : {OnOverflow::kPromote, OnOverflow::kSkip}) {
    Sequential student(Linear(8, 8));
    Sequential teacher(Lambda(relu), Linear(8, 8), Lambda([](const Tensor& x) { return x * 1e6F; }), LayerNorm(8));
    teacher.set_name("teacher");
    student.to(device);
    teacher.to(device);
    teacher.freeze();
    AdamW optimizer(student);
    const LossFunction loss = [&](const Tensor& outputs, const Tensor& inputs) {
      return mse_loss(outputs, teacher(inputs));
    };
    const auto run = [&] {
      return train(student, optimizer, noise_rows(64), {}, loss,
                   {.epochs = 8, .batch_size = 16, .on_overflow = action});
    };
    if (action == OnOverflow::kSkip) {
      EXPECT_TRUE(refuses<Diverged>(run, {"in teacher, 2, forward (scale)", "that model's layer(\"2\")"}));
    } else {
      EXPECT_EQ(run().promoted, (std::vector<Promotion>{{"2", "scale", Precision::kFp32, 1, "teacher"}}));
      EXPECT_GE(optimizer.status().updates(), 30);
    }
  }
}

// The generator's part overflows from the sixth step on. The critic takes two steps to each of its.
struct SmallGan {
  explicit SmallGan(Device device) {
    g.to(device);
    d.to(device);
    const auto fake = [=, this] { return g(randn({16, 8}, device)); };
    const AdamW of_d(d, {.loss_scale = kModestScale});
    const StepPart critic{
        {of_d}, [=, this](const Batch& batch) { return mean(softplus(d(fake().detach()) - d(batch.images))); }};
    parts = {critic,
             {{AdamW(g, {.loss_scale = LossScaleOptions{.initial = 16}})},
              [=, this](const Batch& batch) {
                const Tensor half = cast(fake(), DType::kFloat16);
                return mean(d(rms_norm(half * cast(batch["gain"], DType::kFloat16))));
              }},
             critic};
  }

  Checkpoint checkpoint() {
    return Checkpoint({{"d", Checkpoint(d, parts[0].optimizers[0])}, {"g", Checkpoint(g, parts[1].optimizers[0])}});
  }

  void run(int steps) {
    SampleLoader loader(data, g.device(), {16});
    HealingStep step(parts, loader);
    for (int i = 0; i < steps; ++i) step();
    step.finish();
  }

  Sequential g{Linear(8, 8), BatchNorm(8), Dropout(0.25F)};
  Sequential d{Linear(8, 8), Dropout(0.25F), Lambda(tanh), Linear(8, 1)};
  std::vector<StepPart> parts;
  Samples data{16, [rows = noise_rows(16)](int64_t index, int64_t epoch) {
                 return Sample{rows.read(index, epoch).input, {}, {{"gain", Tensor::full({1}, epoch < 5 ? 1 : 6e4F)}}};
               }};
};

TEST_P(SeveralParts, AStepOfSeveralHealsAndResumesBitForBit) {
  const ExecutionScope execution({.deterministic = true});
  const ScratchFolder folder;
  const auto end_after = [&](int stop) {
    manual_seed(4);
    SmallGan first(device);
    first.run(stop);
    first.checkpoint().save(folder.path("file"));
    manual_seed(5);
    SmallGan second(device);
    second.data = first.data;
    const Checkpoint loaded = Checkpoint::load(folder.path("file"));
    loaded.part("d").restore(second.d, second.parts[0].optimizers[0]);
    loaded.part("g").restore(second.g, second.parts[1].optimizers[0]);
    second.run(10 - stop);
    EXPECT_EQ(second.parts[0].optimizers[0].status().updates(), 20);
    EXPECT_EQ(second.parts[1].optimizers[0].status().updates(), 10);
    EXPECT_EQ(second.g.promotions(), (std::vector<Promotion>{{"", "multiply", Precision::kFp32, 6}}));
    return second.checkpoint().tensors;
  };
  const auto whole = end_after(10);
  EXPECT_TRUE(end_after(3) == whole);
  EXPECT_TRUE(end_after(7) == whole);
}

TEST_P(SeveralModels, RandomTensorsAreFreshAndOfTheirDistributions) {
  Tensor normal;
  const auto step = as_step([&] { normal = randn({20'000}, device); });
  std::set<float> firsts;
  for (int i = 0; i < 4; ++i) step(), firsts.insert(normal.values()[0]);
  EXPECT_EQ(firsts.size(), 4);
  EXPECT_NEAR(mean(normal).item(), 0, 0.03);
  EXPECT_NEAR(mean(pow(normal, 4)).item(), 3, 0.3);
  EXPECT_NEAR(mean(rand({20'000}, device)).item(), 0.5, 0.01);
  const std::vector<float> whole = randint(-1, 3, {200}, device).values();
  EXPECT_THAT(std::set(whole.begin(), whole.end()), testing::ElementsAre(-1, 0, 1, 2));
}

TEST_P(SeveralParts, RowsOfUnequalLengthTrainInAFewShapes) {
  const auto read = [](int64_t index, int64_t) {
    const int64_t length = index < 2 ? 13 : 1 + index % 4;
    return Sample{.named = {{"ids", Tensor::from_labels(std::vector<int32_t>(length, index % 4))},
                            {"next", Tensor::from_labels(std::vector<int32_t>(length, (index + 1) % 4))}}};
  };
  const Samples rows{32, read, {{"ids", 0}, {"next", -1}}, {16, 4}};
  Sequential model(Embedding(4, 8), Linear(8, 4));
  model.to(device);
  AdamW optimizer(model, {.lr = 0.05F});
  std::set<int64_t> lengths;
  TrainOptions options{.epochs = 12, .batch_size = 4, .accumulate = 2};
  options.loss_of_batch = [&](const Batch& batch) {
    lengths.insert(batch["ids"].size(1));
    return cross_entropy(reshape(model(batch["ids"]), {-1, 4}), reshape(batch["next"], {-1}));
  };
  EXPECT_LT(train(model, optimizer, rows, rows, {}, options).validation.loss, 0.01);
  EXPECT_THAT(lengths, testing::ElementsAre(4, 16));
  EXPECT_TRUE(refuses([&] { SampleLoader({32, read, rows.padding, {8}}, device, {32}).next(); }, {"13 rows", "8"}));
  EXPECT_TRUE(refuses([&] { SampleLoader(rows, device, {4}).next()["id"]; }, {"\"id\"", "ids"}));
}

}  // namespace
}  // namespace mezzo
