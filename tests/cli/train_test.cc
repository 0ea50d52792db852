#include <fstream>

#include "mezzo/framework/runtime/util/text.h"
#include "mezzo/tests/cli/invoke.h"
#include "mezzo/tests/cli/photos.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/scratch_folder.h"
#include "mezzo/vision/config_file.h"

namespace mezzo {
namespace {

using testing::HasSubstr;

MEZZO_DEVICE_SUITE(Command);

TEST_P(Command, TrainEndsWithTheContractsKeys) {
  MEZZO_NEEDS_BF16(device);
  const Invocation run = train_briefly({"--device", device.name(), "--precision", "bf16"});
  ASSERT_EQ(run.code, 0) << run.err;
  const nlohmann::json last = run.last_json();
  for (const char* key : {"loss", "top1", "images_per_s", "seconds"}) EXPECT_GT(last.at(key).get<double>(), 0) << key;
  EXPECT_EQ(last["steps"], 3);
  EXPECT_EQ(last["skipped_steps"], 0);
  EXPECT_EQ(last["loss_scale"], 1);
  EXPECT_EQ(last["classes"][1], "Trouser");
  EXPECT_EQ(last["device"], device.name());
  EXPECT_EQ(last["precision"], "bf16");
  EXPECT_THAT(run.err, HasSubstr(device.description()));
}

TEST_P(Command, TheSavedConfigRepeatsTheRun) {
  const ScratchFolder folder;
  const auto outcome = [](const Invocation& run) {
    return std::pair(run.last_json().at("validation_loss").get<double>(), run.last_json().at("steps"));
  };
  const Invocation first = train_briefly({"--device", device.name(), "--deterministic", "--optimizer", "adamw",
                                          "--loss-scale", "128", "--seed", "9", "--out", folder.path("run")});
  const std::string config = folder.path("run/config.textproto");
  EXPECT_EQ(outcome(invoke({"train", "--json", "--config", config, "--out", folder.path("again")})), outcome(first));
  EXPECT_NE(outcome(invoke({"train", "--json", "--config", config, "--seed", "0"})), outcome(first));
  EXPECT_THAT(train_briefly({"--out", folder.path("run")}).err, HasSubstr("another run"));
}

TEST_P(Command, BenchStepEndsWithTheContractsKeys) {
  const Invocation run = invoke({"bench", "step", "--json", "--device", device.name(), "--model", "resnet8",
                                 "--batch-size", "4", "--image-size", "8"});
  ASSERT_EQ(run.code, 0) << run.err;
  const nlohmann::json last = run.last_json();
  EXPECT_EQ(last["model"], "resnet8");
  EXPECT_EQ(last["batch"], 4);
  for (const char* key : {"ms", "images_per_s", "peak_gib", "first_step_s"})
    EXPECT_GT(last.at(key).get<double>(), 0) << key;
}

TEST_P(Command, BenchLoaderEndsWithItsOwnRate) {
  const ScratchFolder folder;
  const Invocation run = invoke({"bench", "loader", "--json", "--device", device.name(), "--batch-size", "4", "--data",
                                 write_photos(folder, "photos", {"red", "blue"}, 6)});
  ASSERT_EQ(run.code, 0) << run.err;
  const nlohmann::json last = run.last_json();
  EXPECT_EQ(last["source"], "files");
  EXPECT_EQ(last["batch"], 4);
  EXPECT_GT(last.at("images_per_s").get<double>(), 0);
}

TEST_P(Command, RunningOutOfMemoryExitsWithOne) {
  const Invocation run =
      invoke({"bench", "step", "--device", device.name(), "--batch-size", "1000000", "--image-size", "4096"});
  EXPECT_EQ(run.code, 1);
  EXPECT_THAT(run.err, testing::AllOf(HasSubstr("out of memory on " + device.name()), HasSubstr("--batch-size")));
}

TEST(TrainCommand, TrainsOnAFolderWhoseNamesAreNotUtf8) {
  const ScratchFolder folder;
  for (uint32_t i = 0; i < 12; ++i)
    folder.write_image((i % 2 == 0 ? "caf\xE9/" : "\"tea\"/") + std::to_string(i) + ".jpg", 5, 7, i);
  const Invocation run = train_briefly({"--data", folder.path()});
  EXPECT_EQ(run.last_json()["classes"], (std::vector<std::string>{"\"tea\"", "caf\\xe9"}));
}

TEST(TrainCommand, BadInputGetsOneLineAndExitCodeTwo) {
  const ScratchFolder folder;
  const std::pair<std::vector<std::string>, std::string> cases[] = {
      {{"--epoch", "1"}, "--epoch"},
      {{"--epochs", "-1"}, "--epochs"},
      {{"--epochs", "0"}, "--epochs"},
      {{"--batch-size", "99999999999"}, "--batch-size"},
      {{"--batch-size", "7001"}, "7000 training images"},
      {{"--image-size", "5000"}, "at most 4096"},
      {{"--lr", "0,1"}, "--lr"},
      {{"--lr", "nan"}, "lr"},
      {{"--loss-scale", "0"}, "loss scale"},
      {{"--precision", "fp4"}, "--precision"},
      {{"--optimizer", "lion"}, "--optimizer"},
      {{"--inject", "inf:conv1"}, "--inject"},
      {{"--inject", "7:conv1:1"}, "--inject"},
      {{"--inject", "nan:conv1:5-2"}, "--inject"},
      {{"--inject", "nan:conv9:1"}, "conv9"},
      {{"--layer-precision", "fc"}, "fc=fp32"},
      {{"--layer-precision", "layer4=fp32"}, "layer4"},
      {{"--op-precision", "conv=fp32"}, "conv2d"},
      {{"--model", "vgg"}, "resnet50"},
      {{"--device", "cuda:99"}, "cuda:99"},
      {{"--data", ""}, "--data"},
      {{"--data", folder.path("absent")}, "absent"},
      {{"--out", folder.write("file", "") + "/run"}, "--out"},
      {{"--config", folder.path("absent")}, "absent: No such file"},
      {{"--config", folder.path()}, "Is a directory"},
      {{"--config", folder.write("typo", "epochs: 1\nbach_size: 2")}, "typo:2:"},
      {{"--config", folder.write("value", "\r\nepochs: many\r\n")}, "Near: epochs: many"},
      {{"--resume"}, "--out"},
      {{"--init", folder.write("weights", "")}, "weights: it is empty"},
      {{"--config", folder.write("wide", std::string("\xFF\xFEm\0", 4))}, "UTF-16"},
      {{"--config", folder.write("long", std::string(2 << 20, ' '))}, "1 MiB"},
      {{"--config", folder.write("share", "schedule { warmup: 500 }")}, "warmup"},
  };
  for (const auto& [arguments, cause] : cases) {
    const Invocation run = train_briefly(arguments);
    EXPECT_EQ(run.code, 2) << cause;
    EXPECT_EQ(run.out, "");
    EXPECT_THAT(run.err, HasSubstr(cause));
    EXPECT_EQ(std::ranges::count(run.err, '\n'), 1) << run.err;
  }
}

TEST(CommandLine, HelpIsNoErrorButNoCommandIs) {
  EXPECT_EQ(invoke({"train", "--help"}).code, 0);
  EXPECT_THAT(invoke({"train", "--help"}).out, HasSubstr("--loss-scale"));
  EXPECT_EQ(invoke({}).code, 2);
  EXPECT_EQ(invoke({"bench"}).code, 2);
}

TEST(CommandLine, TellsItsVersionAndModels) {
  EXPECT_EQ(invoke({"--version"}).out, "mezzo " + std::to_string(MEZZO_VERSION_MAJOR) + "." +
                                           std::to_string(MEZZO_VERSION_MINOR) + "." +
                                           std::to_string(MEZZO_VERSION_PATCH) + "\n");
  EXPECT_THAT(invoke({"models", "--json"}).out,
              testing::HasSubstr(R"({"name":"resnet50","parameters":25557032,"image_size":224})"));
}

TEST_P(Command, TrainsAndEvaluatesAVitWithAdamW) {
  const ScratchFolder folder;
  const Invocation run = train_briefly({"--device", device.name(), "--model", "vit_tiny", "--recompute", "--data",
                                        write_photos(folder, "photos", {"red", "blue"}, 10), "--image-size", "16",
                                        "--batch-size", "8", "--max-steps", "1", "--out", folder.path("run")});
  ASSERT_EQ(run.code, 0) << run.err;
  EXPECT_THAT(folder.read("run/config.textproto"), testing::HasSubstr("kind: adamw"));
  const Invocation again =
      invoke({"eval", "--json", "--device", device.name(), "--checkpoint", folder.path("run/last.safetensors")});
  EXPECT_EQ(again.last_json().at("top1"), run.last_json().at("top1"));
  EXPECT_NEAR(again.last_json().at("loss").get<double>(), run.last_json().at("validation_loss").get<double>(), 2e-3);
}

TEST(LanguageModels, RefuseWhatIsForImages) {
  for (const auto& [arguments, words] : std::map<std::vector<std::string>, std::string>{
           {{"train", "--model", "gpt2"}, "language model"},
           {{"bench", "step", "--model", "gpt2", "--length", "1025"}, "at most 1024"},
           {{"bench", "step", "--model", "gpt2", "--image-size", "8"}, "--length"},
           {{"profile", "--model", "vit_tiny", "--length", "8"}, "--image-size"}}) {
    const Invocation run = invoke(arguments);
    EXPECT_EQ(run.code, 2);
    EXPECT_THAT(run.err, testing::HasSubstr(words));
  }
}

TEST_P(Command, MuonLearns) {
  const Invocation run =
      train_briefly({"--device", device.name(), "--optimizer", "muon", "--max-steps", "60", "--batch-size", "32"});
  EXPECT_GT(run.last_json().at("top1").get<double>(), 30) << run.err;  // three times chance
}

TEST(ConfigFile, ReadsWhatWindowsSaves) {
  const ScratchFolder folder;
  EXPECT_EQ(read_config(folder.write("config", "\xEF\xBB\xBF# café\r\nepochs: 3\r\n")).epochs(), 3);
}

TEST(ConfigFile, TheExamplesParse) {
  if (!std::filesystem::exists("examples/configs")) GTEST_SKIP() << "not run from the project's root";
  EXPECT_EQ(read_config("examples/configs/cifar10_resnet18.textproto").batch_size(), 512);
  EXPECT_EQ(read_config("examples/configs/cifar10_resnet20.textproto").batch_size(), 128);
  EXPECT_EQ(read_config("examples/configs/cifar10_speedrun.textproto").batch_size(), 1666);
  EXPECT_EQ(read_config("examples/configs/flowers_resnet18.textproto").batch_size(), 32);
}

TEST(ConfigFile, ACommentEndsAtAnyLineEnd) {
  const ScratchFolder folder;
  for (const std::string end : {"\n", "\r\n", "\r"})
    EXPECT_THAT(RunConfig::read(folder.write("a.textproto", replaced("# mine|epochs: 3|", "|", end))).text(),
                HasSubstr("epochs: 3"));
}

}  // namespace

}  // namespace mezzo
