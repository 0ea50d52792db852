#include <csignal>

#include "mezzo/tests/cli/invoke.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

MEZZO_DEVICE_SUITE(OverflowCommand);

TEST_P(OverflowCommand, AnInjectedFaultIsSkippedAndExplained) {
  const Invocation run = train_briefly({"--device", device.name(), "--max-steps", "40", "--loss-scale", "64",
                                        "--inject", "inf:conv1:3", "--inject", "nan:fc:30-31"});
  ASSERT_EQ(run.code, 0) << run.err;
  EXPECT_EQ(run.last_json()["steps"], 40);
  EXPECT_EQ(run.last_json()["skipped_steps"], 3);
  EXPECT_THAT(run.err,
              AllOf(HasSubstr("step 3 skipped; loss scale now 64. conv1, forward (inject): inf"),
                    HasSubstr("fc, forward (inject): NaN"), HasSubstr("step 31 skipped; loss scale now 64\n")));
  EXPECT_THAT(run.out, HasSubstr(R"("layer":"conv1","op":"inject","pass":"forward","value":"inf","cause":"injected")"));
}

TEST_P(OverflowCommand, ABackOffIsOneQuietLineUnlessAsked) {
  const ScratchFolder folder;
  std::vector<std::string> flags = {"--device", device.name(), "--config",
                                    folder.write("config", "loss_scale { initial: 16777216 }")};
  EXPECT_THAT(train_briefly(flags).err,
              AllOf(HasSubstr("step 1 skipped; loss scale now 8388608\n"), Not(HasSubstr("backward"))));
  flags.emplace_back("--explain");
  EXPECT_THAT(train_briefly(flags).err, HasSubstr("backward (cross_entropy): a gradient reached"));
}

TEST(OverflowOutput, AnEpochWithNoUpdateYetShowsNoLoss) {
  const Invocation run = train_briefly({"--max-steps", "1", "--inject", "inf:fc:1:backward"});
  EXPECT_THAT(run.err, AllOf(HasSubstr("] 1/1 loss - "), HasSubstr("epoch 1/1  loss - "), Not(HasSubstr("nan"))));
}

TEST_P(OverflowCommand, DivergenceExitsWithThreeAndNamesTheLayer) {
  for (const char* steps : {"12", "100"}) {
    const Invocation run =
        train_briefly({"--device", device.name(), "--max-steps", steps, "--inject", "nan:layer2.0.bn1:2-1000"});
    EXPECT_EQ(run.code, 3);
    EXPECT_THAT(run.err, testing::ContainsRegex("mezzo: training diverged .* layer2.0.bn1, forward"));
  }
  const Invocation run = train_briefly({"--device", device.name(), "--max-steps", "100", "--lr", "1e4"});
  EXPECT_EQ(run.code, 3);
  EXPECT_THAT(run.err, testing::ContainsRegex("mezzo: training diverged .*above FP16's 65504"));
}

TEST_P(OverflowCommand, MeasuringChangesNothing) {
  const ScratchFolder folder;
  std::vector<std::string> flags = {"--device", device.name(), "--deterministic", "--max-steps", "7"};
  const Invocation plain = train_briefly(flags);
  flags.insert(flags.end(), {"--numerics-every", "3", "--out", folder.path()});
  const Invocation measured = train_briefly(flags);
  EXPECT_EQ(measured.last_json().at("validation_loss").get<double>(),
            plain.last_json().at("validation_loss").get<double>());
  EXPECT_THAT(measured.out, AllOf(HasSubstr(R"("numerics","step":3,)"), HasSubstr(R"("numerics","step":6,)")));
  EXPECT_THAT(folder.read("numerics.html"), HasSubstr("at step 6"));
}

TEST_P(OverflowCommand, OverridesTakeLayersOutOfDanger) {
  MEZZO_NEEDS_BF16(device);
  const ScratchFolder folder;
  const auto at_risk = [&](std::vector<std::string> flags) {
    flags.insert(flags.begin(),
                 {"numerics", "--json", "--device", device.name(), "--image-size", "4", "--loss-scale", "1e8"});
    return invoke(flags).last_json().at("layers_at_risk").get<std::vector<std::string>>();
  };
  EXPECT_THAT(at_risk({}), testing::IsSupersetOf({"fc", "conv1"}));
  EXPECT_THAT(at_risk({"--layer-precision", "fc=fp32"}),
              AllOf(testing::Contains("conv1"), Not(testing::Contains("fc"))));
  EXPECT_THAT(at_risk({"--config", folder.write("config", R"(override { layer: "conv1" })")}),
              Not(testing::Contains("conv1")));
  EXPECT_THAT(at_risk({"--op-precision", "linear=bf16"}), Not(testing::Contains("fc")));
}

TEST(NumericsCommand, NamesStayTextInThePage) {
  const ScratchFolder folder;
  for (uint32_t i = 0; i < 8; ++i)
    folder.write_image("<img src=x>&/" + std::to_string(i % 2) + "/" + std::to_string(i) + ".png", 4, 4, i * 999);
  const Invocation run =
      invoke({"numerics", "--data", folder.path("<img src=x>&"), "--html", folder.path("page.html")});
  EXPECT_THAT(run.out, AllOf(HasSubstr("layer1.0.conv1"), HasSubstr("Recommended loss scale")));
  EXPECT_THAT(folder.read("page.html"),
              AllOf(HasSubstr("&#60;img src=x&#62;&#38;"), Not(HasSubstr("<img")), Not(HasSubstr("http"))));
  EXPECT_EQ(invoke({"numerics", "--image-size", "4", "--html", folder.path("absent/page.html")}).code, 2);
}

// Its second block's output is far above FP16's range, and the batch norm after it brings that back.
std::string write_loud_weights(const ScratchFolder& folder) {
  manual_seed(1);
  ResNet model("resnet8", {.classes = 10, .in_channels = 1});
  model.layer("layer2.0.conv2").parameters()[0].tensor.copy_from(random_normal({32, 3, 3, 32}, 10'000));
  model.layer("layer2.0.bn2").buffers()[1].tensor.fill(1e10F);
  Checkpoint weights(model);
  const Dataset data = sample_dataset({.image_size = 8});
  ModelCard{"resnet8", true, data.classes, data.train.format(), measure_pixels(data.train)}.attach_to(weights);
  weights.save(folder.path("loud.safetensors"));
  return folder.path("loud.safetensors");
}

TEST_P(OverflowCommand, ALayerThatOverflowsHealsAndStaysHealed) {
  MEZZO_NEEDS_BF16(device);
  const ScratchFolder folder;
  const std::vector<std::string> flags = {"--device",     device.name(), "--init",       write_loud_weights(folder),
                                          "--image-size", "8",           "--loss-scale", "64"};
  const auto run = [&](std::vector<std::string> more) {
    more.insert(more.begin(), flags.begin(), flags.end());
    return train_briefly(more);
  };
  const Invocation healed = run({"--out", folder.path("run")});
  ASSERT_EQ(healed.code, 0) << healed.err;
  const auto promoted =
      nlohmann::json::parse(R"([{"layer": "layer2.0.conv2", "op": "conv2d", "precision": "bf16", "step": 1}])");
  EXPECT_EQ(healed.last_json()["promoted"], promoted);
  EXPECT_EQ(healed.last_json()["skipped_steps"], 0);
  EXPECT_THAT(healed.err, HasSubstr("step 1 overflowed FP16; from now on it runs layer2.0.conv2 conv2d in bf16"));
  const Invocation resumed = run({"--out", folder.path("run"), "--resume", "--max-steps", "5"});
  EXPECT_EQ(resumed.last_json()["promoted"], promoted);
  EXPECT_THAT(resumed.err, Not(HasSubstr("overflowed")));
  EXPECT_EQ(
      invoke({"eval", "--json", "--checkpoint", folder.path("run/last.safetensors")}).last_json()["widened_batches"],
      0);

  const Invocation skipping = run({"--on-overflow", "skip"});
  EXPECT_EQ(skipping.code, 3);
  EXPECT_THAT(skipping.err, AllOf(HasSubstr("--layer-precision layer2.0.conv2=fp32"), HasSubstr("--precision bf16")));
  EXPECT_EQ(run({"--on-overflow", "skip", "--layer-precision", "layer2.0.conv2=fp32"}).last_json()["skipped_steps"], 0);
  EXPECT_EQ(run({"--on-overflow", "skip", "--precision", "bf16"}).last_json()["skipped_steps"], 0);
}

TEST_P(OverflowCommand, AStopJustAfterAPromotionChangesNothing) {
  MEZZO_NEEDS_BF16(device);
  const ScratchFolder folder;
  const auto flags = [&, weights = write_loud_weights(folder)](const std::string& out) -> std::vector<std::string> {
    return {"train",
            "--init",
            weights,
            "--device",
            device.name(),
            "--deterministic",
            "--loss-scale",
            "64",
            "--max-steps",
            "3",
            "--batch-size",
            "8",
            "--early-stop",
            "1",
            "--checkpoint-every",
            "1",
            "--resume",
            "--out",
            folder.path(out)};
  };
  Tripwire tripwire("step 1 overflowed", [] { std::raise(SIGINT); });
  ASSERT_EQ(invoke(flags("broken"), tripwire).code, 128 + SIGINT);
  EXPECT_THAT(invoke(flags("broken")).err, Not(HasSubstr("epoch 0")));
  ASSERT_EQ(invoke(flags("whole")).code, 0);
  for (const std::string file : {"/last.safetensors", "/best.safetensors"})
    EXPECT_TRUE(Checkpoint::load(folder.path("broken" + file)).tensors ==
                Checkpoint::load(folder.path("whole" + file)).tensors);
}

TEST_P(OverflowCommand, ARunThatEndsRuinedExitsWithThree) {
  for (const Precision precision : supported(device, {Precision::kFp16, Precision::kBf16})) {
    for (const char* steps : {"2", "8"}) {
      const Invocation run =
          train_briefly({"--device", device.name(), "--optimizer", "adamw", "--lr", "1000", "--max-steps", steps,
                         "--precision", std::string(name_of(precision)), "--loss-scale", "1"});
      EXPECT_EQ(run.code, 3) << run.err;
    }
  }
}

TEST_P(OverflowCommand, EvalAndPredictRunAnOverflowedPassAgain) {
  const ScratchFolder folder;
  const std::string weights = write_loud_weights(folder);
  const std::string image = folder.write_image("data/0/grey.png", 8, 8, 0xF0F0F0);
  for (uint32_t label = 1; label < 10; ++label)
    folder.write_image("data/" + std::to_string(label) + "/a.png", 8, 8, 0x141414 * label);
  for (const auto& [command, figure] :
       {std::pair<std::vector<std::string>, std::string>{{"eval", "--data", folder.path("data")}, "loss"},
        {{"predict", image}, "probability"}}) {
    const auto in = [&](const std::string& precision) {
      std::vector<std::string> arguments = command;
      arguments.insert(arguments.end(),
                       {"--json", "--device", device.name(), "--checkpoint", weights, "--precision", precision});
      return invoke(arguments);
    };
    const Invocation narrow = in("fp16");
    EXPECT_THAT(narrow.err, HasSubstr("ran again in FP32"));
    EXPECT_EQ(narrow.last_json().at(figure).get<double>(), in("fp32").last_json().at(figure).get<double>());
  }
}

TEST_P(OverflowCommand, ARunThatBlowsUpExitsWithThreeAndResumesAtALowerRate) {
  for (const std::string seed : {"0", "1", "2", "3"}) {
    SCOPED_TRACE(seed);
    const ScratchFolder folder;
    std::vector<std::string> flags = {"--device",    device.name(), "--seed", seed,          "--optimizer", "adamw",
                                      "--max-steps", "40",          "--out",  folder.path(), "--lr",        "10"};
    const Invocation wild = train_briefly(flags);
    EXPECT_EQ(wild.code, 3) << wild.err;
    EXPECT_THAT(wild.err, testing::ContainsRegex("diverged.*[Ll]ower --lr"));
    flags.insert(flags.end(), {"--resume", "--lr", "0.003"});
    const Invocation tame = train_briefly(flags);
    ASSERT_EQ(tame.code, 0) << tame.err;
    const Invocation fresh = train_briefly(
        {"--device", device.name(), "--seed", seed, "--optimizer", "adamw", "--max-steps", "40", "--lr", "0.003"});
    EXPECT_NEAR(tame.last_json().at("loss").get<double>(), fresh.last_json().at("loss").get<double>(), 0.05);
    EXPECT_EQ(tame.last_json()["promoted"].size(), 0);
  }
}

TEST_P(OverflowCommand, TheAdviceOnAScaleThatIsTooLargeWorks) {
  MEZZO_NEEDS_BF16(device);
  std::vector<std::string> flags = {"--device", device.name(), "--max-steps", "20", "--loss-scale", "1e9"};
  const Invocation run = train_briefly(flags);
  EXPECT_EQ(run.code, 3);
  EXPECT_THAT(run.err, AllOf(HasSubstr("a smaller scale (--loss-scale)"), HasSubstr("--precision bf16")));
  flags.insert(flags.end(), {"--precision", "bf16"});
  EXPECT_EQ(train_briefly(flags).last_json()["skipped_steps"], 0);
  flags.insert(flags.end(), {"--precision", "fp16", "--loss-scale", "64"});
  EXPECT_EQ(train_briefly(flags).last_json()["skipped_steps"], 0);
}

}  // namespace

}  // namespace mezzo
