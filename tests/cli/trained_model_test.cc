#include "mezzo/framework/export/onnx.pb.h"
#include "mezzo/tests/cli/invoke.h"
#include "mezzo/tests/cli/photos.h"
#include "mezzo/tests/cli/trained.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

MEZZO_RUN_ON(Trained, "cpu", "cuda");

TEST_P(Trained, EvalPredictAndExportKnowTheClassesByName) {
  const nlohmann::json end = learn_colours();
  const nlohmann::json held_out = on_device({"eval", "--checkpoint", checkpoint, "--data", photos}).last_json();
  EXPECT_EQ(held_out["images"], 3);
  EXPECT_NEAR(held_out["loss"].get<double>(), end["validation_loss"].get<double>(), 1e-2);

  const std::string weights = folder.path("model.safetensors");
  ASSERT_EQ(invoke({"export", "--checkpoint", checkpoint, "--out", weights}).code, 0);
  EXPECT_FALSE(Checkpoint::load(weights).has_optimizer());
  const std::string reds = folder.path("reds");
  for (int i = 0; i < 7; ++i) folder.write_image("reds/red/" + std::to_string(i) + ".jpg", 25, 25, (245 - 9 * i) << 16);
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

TEST_P(Trained, ACopyOfTheDataIsKnownAndItsPreprocessingTravels) {
  learn_colours();
  std::filesystem::copy(photos, folder.path("copy"), std::filesystem::copy_options::recursive);
  EXPECT_EQ(
      on_device({"eval", "--checkpoint", folder.path("run"), "--data", folder.path("copy")}).last_json()["images"], 3);
  EXPECT_EQ(on_device({"eval", "--checkpoint", checkpoint, "--data", write_photos(folder, "few", {"red"}, 10)})
                .last_json()["images"],
            1);
  EXPECT_THAT(on_device({"train", "--init", checkpoint, "--data", photos, "--max-steps", "1"}).err,
              HasSubstr("images of 4x4"));
}

TEST_P(Trained, EvalShowsWhichClassesFailAndKeepsNamesAsText) {
  const std::string odd = "=<b>\"x\"";
  std::filesystem::rename(photos + "/blue", photos + "/" + odd);
  learn_colours();
  for (int i = 0; i < 8; ++i)
    folder.write_image("test/" + (i < 4 ? "red" : odd) + "/" + std::to_string(i % 4) + ".jpg", 25, 25,
                       (245 - i) << (i < 4 ? 16 : 8));
  for (const char* flag : {"--tta", "--skip-bad-files"}) {
    const Invocation run = on_device({"eval", "--checkpoint", checkpoint, "--data", folder.path("test"), flag, "--html",
                                      folder.path("a.html"), "--csv", folder.path("a.csv")});
    const nlohmann::json result = run.last_json();
    EXPECT_EQ(result["confusion"].dump(), "[[0,4,0],[0,0,0],[0,0,4]]");
    EXPECT_EQ(result["per_class"][1].dump(), R"({"class":"green","images":0,"precision":0.0,"recall":null})");
    EXPECT_EQ(result["balanced_accuracy"], 50);
    EXPECT_TRUE(result["top5"].is_null());
    EXPECT_THAT(run.err, HasSubstr("no image is right in 1 of 3 classes: " + odd));
  }
  EXPECT_THAT(folder.read("a.html"),
              AllOf(Not(HasSubstr(odd)), HasSubstr("=&#60;b&#62;"), HasSubstr("<polyline"), HasSubstr("Heat map")));
  EXPECT_THAT(folder.read("a.csv"), HasSubstr(R"(/0.jpg","'=<b>""x""","green",0.)"));
}

TEST_P(Trained, PredictTakesFoldersAndWritesTablesAndFeatures) {
  learn_colours();
  folder.write("photos/green/\33[2J.jpg", "broken");
  const Invocation run =
      on_device({"predict", "--checkpoint", checkpoint, photos, "--top-k", "2", "--batch-size", "7", "--skip-bad-files",
                 "--csv", folder.path("a.csv"), "--features", folder.path("a.safetensors")});
  ASSERT_EQ(run.code, 0) << run.err;
  EXPECT_THAT(run.err, HasSubstr(R"(\x1b[2J.jpg: it is no JPEG)"));
  const nlohmann::json top = run.last_json()["top"];
  EXPECT_EQ(top.size(), 2);
  EXPECT_EQ(top[0]["index"], 2);
  EXPECT_THAT(folder.read("a.csv"), testing::StartsWith("file,class,probability,class_2,probability_2\n\"" + photos +
                                                        "/blue/0.jpg\",\"blue\",0."));
  const Checkpoint weights = Checkpoint::load(checkpoint);
  const Tensor features = Checkpoint::load(folder.path("a.safetensors")).get("features");
  ASSERT_EQ(features.shape(), (Shape{30, 64}));
  EXPECT_NEAR(softmax(linear(features, weights.get("fc.weight"), weights.get("fc.bias"))).values().back(),
              top[0]["probability"].get<double>(), 5e-3);
}

TEST_P(Trained, NoOutputReplacesAnInputOrACheckpoint) {
  learn_colours();
  const std::string best = folder.path("run/best.safetensors");
  for (const std::string& file : {checkpoint, best, photos + "/red/0.jpg", folder.path("run/metrics.jsonl"),
                                  folder.path("run/config.textproto")}) {
    const std::string before = folder.read(file);
    for (const std::vector<std::string>& command : {std::vector<std::string>{"numerics", "--html"},
                                                    {"eval", "--csv"},
                                                    {"predict", photos, "--features"},
                                                    {"export", "--out"}}) {
      std::vector<std::string> arguments = command;
      arguments.insert(arguments.end(), {file, "--checkpoint", checkpoint});
      EXPECT_EQ(invoke(arguments).code, 2) << command[0] << file;
    }
    EXPECT_TRUE(folder.read(file) == before);
  }
}

}  // namespace
}  // namespace mezzo
