#include "invoke.h"
#include "mezzo/models/onnx.pb.h"
#include "mezzo/tests/support/devices.h"
#include "photos.h"

namespace mezzo {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

class Trained : public OnDevice {
 protected:
  Invocation on_device(std::vector<std::string> arguments) const {
    arguments.insert(arguments.end(), {"--json", "--device", device.name()});
    return invoke(arguments);
  }
  nlohmann::json learn_colours() const {
    return on_device({"train", "--data", photos, "--model", "resnet8", "--image-size", "4", "--batch-size", "9",
                      "--max-steps", "45", "--lr", "0.05", "--out", folder.path("run")})
        .last_json();
  }

  ScratchFolder folder;
  std::string photos = write_photos(folder, "photos", {"red", "green", "blue"}, 10);
  std::string checkpoint = folder.path("run/last.safetensors");
};
MEZZO_RUN_ON(Trained, "cpu", "cuda");

TEST_P(Trained, EvalPredictAndExportKnowTheClassesByName) {
  const nlohmann::json end = learn_colours();
  const nlohmann::json held_out = on_device({"eval", "--checkpoint", checkpoint, "--data", photos}).last_json();
  EXPECT_EQ(held_out["images"], 3);
  EXPECT_NEAR(held_out["loss"].get<double>(), end["validation_loss"].get<double>(), 1e-2);

  const std::string weights = folder.path("model.safetensors");
  ASSERT_EQ(invoke({"export", "--checkpoint", checkpoint, "--out", weights}).code, 0);
  EXPECT_FALSE(Checkpoint::load(weights).has_optimizer());
  const std::string reds = write_photos(folder, "reds", {"red"}, 7);
  for (const std::string& file : {checkpoint, weights}) {
    const nlohmann::json measured =
        on_device({"eval", "--checkpoint", file, "--data", reds, "--batch-size", "3"}).last_json();
    EXPECT_EQ(measured["images"], 7);
    EXPECT_EQ(measured["top1"], 100);
    const Invocation guess = on_device(
        {"predict", "--checkpoint", file, reds + "/red/0.jpg", folder.path("absent.jpg"), photos + "/green/1.jpg"});
    EXPECT_EQ(guess.code, 2);
    EXPECT_THAT(guess.err, HasSubstr("absent.jpg: No such file"));
    EXPECT_THAT(guess.out, HasSubstr(R"(red/0.jpg","class":"red","probability":0.)"));
    EXPECT_EQ(guess.last_json()["class"], "green");
  }
  folder.write_image("reds/pink/1.jpg", 9, 9, 0);
  EXPECT_THAT(on_device({"eval", "--checkpoint", checkpoint, "--data", reds}).err, HasSubstr("no class 'pink'"));
  EXPECT_EQ(on_device({"numerics", "--checkpoint", checkpoint}).last_json()["step"], 46);

  EXPECT_THAT(invoke({"export", "--checkpoint", weights, "--out", checkpoint}).err, HasSubstr("a run's checkpoint"));
  EXPECT_EQ(invoke({"export", "--checkpoint", weights, "--out", folder.path("model.pt")}).code, 2);
  ASSERT_EQ(invoke({"export", "--checkpoint", weights, "--out", folder.path("model.onnx")}).code, 0);
  onnx::Model exported;
  ASSERT_TRUE(exported.ParseFromString(folder.read("model.onnx")));
  EXPECT_EQ(exported.graph().input(0).type().tensor().shape().axis(0).symbol(), "batch");
  EXPECT_EQ(std::ranges::count(exported.graph().node(), "Conv", &onnx::Node::op), 9);
}

TEST_P(Trained, InitKeepsTheBodyAndReplacesTheHeadForOtherClasses) {
  learn_colours();
  const Checkpoint before = Checkpoint::load(checkpoint);
  const auto start_on = [&](const std::string& data, const std::string& out) {
    const Invocation run = on_device({"train", "--init", checkpoint, "--data", data, "--image-size", "4", "--max-steps",
                                      "1", "--lr", "0", "--out", folder.path(out)});
    EXPECT_EQ(run.last_json()["model"], "resnet8");
    const Checkpoint after = Checkpoint::load(folder.path(out + "/best.safetensors"));
    EXPECT_TRUE(after.tensors.at("layer3.0.conv2.weight") == before.tensors.at("layer3.0.conv2.weight"));
    return after.tensors.at("fc.weight") == before.tensors.at("fc.weight");
  };
  EXPECT_TRUE(start_on(photos, "same"));
  EXPECT_FALSE(start_on(write_photos(folder, "two", {"red", "blue"}, 4), "fewer"));
  EXPECT_FALSE(start_on(write_photos(folder, "three", {"red", "green", "navy"}, 4), "renamed"));
  EXPECT_THAT(train_briefly({"--init", checkpoint}).err, HasSubstr("a new head for 10 classes"));  // grey images
  EXPECT_THAT(train_briefly({"--init", checkpoint, "--model", "resnet20"}).err,
              AllOf(HasSubstr("holds a resnet8"), Not(HasSubstr("Training"))));
}

TEST_P(Trained, BadFilesAreNamedOrSkippedAndCounted) {
  folder.write("photos/red/broken.jpg", "");
  EXPECT_THAT(train_briefly({"--data", photos}).err,
              AllOf(HasSubstr("broken.jpg: the file is empty"), HasSubstr("--skip-bad-files")));
  EXPECT_EQ(
      train_briefly({"--data", photos, "--skip-bad-files", "--device", device.name()}).last_json()["skipped_files"], 1);
}

}  // namespace
}  // namespace mezzo
