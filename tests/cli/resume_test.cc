#include <sys/resource.h>

#include <csignal>
#include <fstream>

#include "mezzo/framework/run/run_folder.h"
#include "mezzo/tests/cli/invoke.h"
#include "mezzo/tests/cli/photos.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/pictures.h"
#include "mezzo/vision/config_file.h"

namespace mezzo {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// Three epochs of four steps.
class Resuming : public OnDevice {
 protected:
  std::vector<std::string> flags(const std::string& out, std::vector<std::string> more) const {
    more.insert(more.begin(),
                {"train", "--json", "--data", photos, "--model", "resnet8", "--image-size", "8", "--epochs", "3",
                 "--batch-size", "4", "--deterministic", "--device", device.name(), "--out", folder.path(out)});
    return more;
  }
  Invocation run(const std::string& out, std::vector<std::string> more = {}) const {
    return invoke(flags(out, std::move(more)));
  }
  Checkpoint last(const std::string& out) const { return Checkpoint::load(folder.path(out + "/last.safetensors")); }

  std::vector<nlohmann::json> epochs_logged(const std::string& out) const {
    std::vector<nlohmann::json> epochs;
    std::istringstream lines(folder.read(out + "/metrics.jsonl"));
    for (std::string text; std::getline(lines, text);) {
      const auto line = nlohmann::json::parse(text);
      if (line["event"] == "epoch")
        epochs.push_back({line["epoch"], line["steps"], line["loss"], line["validation_loss"]});
    }
    return epochs;
  }

  ScratchFolder folder;
  std::string photos = write_photos(folder, "photos", {"red", "green"}, 10);
};
MEZZO_RUN_ON(Resuming, "cpu", "cuda");

TEST_P(Resuming, AnInterruptedRunEndsBitIdentical) {
  // The notice of a skipped step is the cue: in an epoch, and at its end, before validation.
  for (const auto& [step, signal] : {std::pair{"6", SIGINT}, {"8", SIGTERM}, {"5", SIGHUP}, {"7", SIGPIPE}}) {
    const std::vector<std::string> more = {"--resume",      "--inject",   std::string("inf:layer1:") + step,
                                           "--optimizer",   "adamw",      "--mixup",
                                           "0.4",           "--cutmix",   "1",
                                           "--randaugment", "9",          "--drop-path",
                                           "0.2",           "--ema",      "0.9",
                                           "--freeze",      "conv1,bn1",  "--class-weights",
                                           "balanced",      "--schedule", "cosine",
                                           "--early-stop",  "3"};
    std::signal(signal, SIG_DFL);
    const std::string whole = std::string("whole") + step;
    ASSERT_EQ(run(whole, more).code, 0);
    Tripwire tripwire(std::string("step ") + step + " skipped", [signal] { std::raise(signal); });
    EXPECT_EQ(invoke(flags(step, more), tripwire).code, 128 + signal);
    EXPECT_EQ(last(step).status().steps, std::stoi(step));
    std::ofstream(folder.path(std::string(step) + "/metrics.jsonl"), std::ios::app) << "{\"torn by a kill";

    const Invocation rest = run(step, more);
    ASSERT_EQ(rest.code, 0) << rest.err;
    EXPECT_EQ(rest.last_json()["steps"], 12);
    EXPECT_TRUE(last(step).tensors == last(whole).tensors);
    EXPECT_EQ(epochs_logged(step), epochs_logged(whole));
  }
}

TEST_P(Resuming, AFinishedRunIsKeptAndCanBeExtended) {
  const nlohmann::json first = run("run").last_json();
  const std::string saved = folder.read("run/last.safetensors");
  EXPECT_THAT(run("run").err, AllOf(HasSubstr("another run"), HasSubstr("--resume")));
  for (const auto& [flag, value, cause] : {std::tuple{"--batch-size", "5", "batch_size is 4"},
                                           {"--seed", "1", "seed"},
                                           {"--model", "resnet20", "resnet8"},
                                           {"--optimizer", "adamw", "optimizer.kind"},
                                           {"--fit", "pad", "crop"},
                                           {"--image-size", "9", "8x8"}}) {
    const Invocation changed = run("run", {"--resume", flag, value});
    EXPECT_EQ(changed.code, 2);
    EXPECT_THAT(changed.err, AllOf(HasSubstr("last.safetensors"), HasSubstr(cause)));
  }
  EXPECT_THAT(run("run", {"--resume", "--data", write_photos(folder, "other", {"red", "blue"}, 10)}).err,
              HasSubstr("classes"));
  const std::string config = folder.read("run/config.textproto");
  const Invocation again = run("run", {"--resume", "--lr", "0.01"});
  for (const char* key : {"steps", "loss", "top1", "validation_loss", "best_top1", "best_step"})
    EXPECT_EQ(again.last_json().at(key), first.at(key)) << key;
  EXPECT_THAT(again.err, AllOf(HasSubstr("The run is finished"), testing::Not(HasSubstr("Changed"))));
  EXPECT_EQ(folder.read("run/config.textproto"), config);
  EXPECT_EQ(std::ranges::distance(std::filesystem::directory_iterator(folder.path("run"))), 5);
  EXPECT_EQ(folder.read("run/last.safetensors"), saved);

  const Invocation longer =
      invoke({"train", "--json", "--resume", "--out", folder.path("run"), "--max-steps", "14", "--device", "cpu"});
  EXPECT_EQ(longer.last_json()["steps"], 14);
  EXPECT_THAT(longer.err, HasSubstr("max_steps from 0 to 14"));
}

TEST_P(Resuming, ADivergedRunGoesOnFromItsLastGoodState) {
  MEZZO_NEEDS_BF16(device);
  const Invocation diverged = run("run", {"--epochs", "9", "--loss-scale", "8", "--inject", "nan:fc:3-99"});
  EXPECT_EQ(diverged.code, 3);
  EXPECT_EQ(last("run").status().updates(), 2);
  const Invocation cured = run("run", {"--epochs", "9", "--resume", "--precision", "bf16"});
  ASSERT_EQ(cured.code, 0) << cured.err;
  EXPECT_EQ(cured.last_json()["skipped_steps"], 16);
  EXPECT_EQ(cured.last_json()["loss_scale"], 1);
}

TEST_P(Resuming, TheSoundStateOutlastsAStop) {
  MEZZO_NEEDS_BF16(device);
  const std::vector<std::string> wild = {"--resume",    "--epochs", "6",    "--precision", "bf16",
                                         "--optimizer", "adamw",    "--lr", "100"};
  Tripwire tripwire("epoch 2/6", [] { std::raise(SIGINT); });
  ASSERT_EQ(invoke(flags("run", wild), tripwire).code, 128 + SIGINT);
  const Invocation diverged = run("run", wild);
  EXPECT_EQ(diverged.code, 3);
  EXPECT_THAT(diverged.err, HasSubstr("the weights are those of step 0"));
  EXPECT_EQ(folder.read("run/metrics.jsonl"), "");

  std::vector<std::string> tame = wild;
  tame.back() = "0.003";
  for (const char* out : {"run", "fresh"}) ASSERT_EQ(run(out, tame).code, 0);
  EXPECT_TRUE(last("run").tensors == last("fresh").tensors);
  EXPECT_EQ(epochs_logged("run"), epochs_logged("fresh"));
}

TEST_P(Resuming, AFullDiskKeepsTheLastCheckpoint) {
  ASSERT_EQ(run("run", {"--epochs", "1"}).code, 0);
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{100'000, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const Invocation full = run("run", {"--resume", "--checkpoint-every", "1"});
  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_EQ(full.code, 1);
  EXPECT_THAT(full.err, HasSubstr("last.safetensors: File too large"));
  EXPECT_EQ(last("run").status().steps, 4);
  EXPECT_FALSE(std::filesystem::exists(folder.path("run/last.safetensors.part")));
}

TEST_P(Resuming, ADamagedCheckpointOrABusyFolderIsRefused) {
  ASSERT_EQ(run("run", {"--epochs", "1"}).code, 0);
  {
    const RunFolder busy(folder.path("run"), true);
    EXPECT_THAT(run("run", {"--resume"}).err, HasSubstr("another run is writing"));
  }
  std::string bytes = folder.read("run/last.safetensors");
  bytes.back() ^= 1;
  folder.write("run/last.safetensors", bytes);
  const Invocation damaged = run("run", {"--resume"});
  EXPECT_EQ(damaged.code, 2);
  EXPECT_THAT(damaged.err, HasSubstr("last.safetensors: it is damaged"));
  EXPECT_EQ(folder.read("run/last.safetensors"), bytes);
}

TEST_P(Resuming, ADamagedBestCheckpointIsReplaced) {
  ASSERT_EQ(run("run", {"--epochs", "1"}).code, 0);
  folder.write("run/best.safetensors", folder.read("run/best.safetensors").substr(0, 999));
  const Invocation rest = run("run", {"--resume"});
  EXPECT_EQ(rest.code, 0);
  EXPECT_THAT(rest.err, HasSubstr("best.safetensors: it is cut short"));
  EXPECT_GE(Checkpoint::load(folder.path("run/best.safetensors")).status().steps, 8);
}

TEST_P(Resuming, ARunFollowsItsFolderWhenThatIsRenamed) {
  Tripwire tripwire("epoch 2/3", [&] {
    std::filesystem::rename(folder.path("run"), folder.path("moved"));
    std::filesystem::create_directory(folder.path("run"));
    EXPECT_TRUE(refuses([&] { RunFolder(folder.path("moved"), true); }, {"another run is writing"}));
  });
  ASSERT_EQ(invoke(flags("run", {"--numerics-every", "11"}), tripwire).code, 0);
  EXPECT_EQ(last("moved").status().steps, 12);
  EXPECT_TRUE(std::filesystem::is_empty(folder.path("run")));
}

TEST_P(Resuming, FilesThatChangedAreNamed) {
  ASSERT_EQ(run("run", {"--epochs", "1"}).code, 0);
  const std::string red = folder.read("photos/red/3.jpg");
  folder.write("photos/red/3.jpg", folder.read("photos/green/3.jpg"));
  folder.write("photos/green/3.jpg", red);
  folder.write_image("photos/red/4.jpg", 24, 26, 0xABCDEF);
  EXPECT_THAT(invoke({"eval", "--checkpoint", folder.path("run")}).err,
              AllOf(HasSubstr("other labels on 2 images"), HasSubstr("1 are new or changed")));
  EXPECT_THAT(run("run", {"--resume"}).err, AllOf(HasSubstr("other labels on 2 images"),
                                                  HasSubstr("added or changed, such as " + photos + "/red/4.jpg")));
}

TEST_P(Resuming, ARunThatStoppedEarlyStaysStopped) {
  for (int again = 0; again < 2; ++again) {
    const nlohmann::json end =
        run("run", {"--resume", "--epochs", "9", "--lr", "0", "--freeze", "backbone", "--early-stop", "2"}).last_json();
    EXPECT_EQ(end["stopped_early"], true);
    EXPECT_EQ(end["epoch"], 3);
  }
}

// Long arrows by subject, which every default that came after format version 2 would treat otherwise.
std::string write_long_arrows(const ScratchFolder& folder) {
  for (int i = 0; i < 24; ++i)
    folder.write("arrows/" + std::to_string(i % 2) + "/s" + std::to_string(i % 8) + "/" + std::to_string(i) + ".bmp",
                 encode_bmp(arrow_picture(40, 130, i % 2 == 0, i)));
  return folder.path("arrows");
}

// Each folder holds two steps of a run on those arrows, by the first release of its format.
TEST_P(Resuming, AStoredRunKeepsItsSplitCropAndMirroring) {
  for (const auto& [version, fit, mirrors] :
       {std::tuple{"version2", Fit::kCrop, true}, {"version3", Fit::kStretch, false}}) {
    std::filesystem::copy(std::string("tests/cli/") + version, folder.path(version));
    const ModelCard before = *ModelCard::stored_in(last(version));
    for (const char* steps : {"3", "4"}) {
      const Invocation more = invoke({"train", "--resume", "--out", folder.path(version), "--data",
                                      write_long_arrows(folder), "--max-steps", steps, "--device", device.name()});
      ASSERT_EQ(more.code, 0) << more.err;
    }
    const ModelCard after = *ModelCard::stored_in(last(version));
    EXPECT_EQ(after.format, before.format);
    EXPECT_EQ(after.format.resizing.fit, fit);
    EXPECT_EQ(after.mirrors, mirrors);
    EXPECT_EQ(after.record->held_out, before.record->held_out);
    EXPECT_EQ(after.record->trained, before.record->trained);
  }
}

// tests/cli/version1 was written by the first release of the format, and must open in every later one.
TEST_P(Resuming, FormatVersionOneStillOpens) {
  std::filesystem::copy("tests/cli/version1", folder.path("run"));
  const Checkpoint old = last("run");
  EXPECT_EQ(old.status().steps, 20);
  EXPECT_EQ(config_text(read_config(folder.path("run/config.textproto"))),
            config_text(parse_config(old.metadata.at("mezzo.config"), "")));
  const nlohmann::json measured =
      invoke({"eval", "--json", "--checkpoint", old.source, "--precision", "fp32", "--device", device.name()})
          .last_json();
  EXPECT_NEAR(measured["loss"].get<double>(), 3.431305, 1e-4);
  const Invocation more = invoke(
      {"train", "--json", "--resume", "--out", folder.path("run"), "--max-steps", "22", "--device", device.name()});
  ASSERT_EQ(more.code, 0) << more.err;
  EXPECT_EQ(more.last_json()["steps"], 22);
  EXPECT_EQ(more.last_json()["classes"][9], "Ankle boot");
}

}  // namespace
}  // namespace mezzo
