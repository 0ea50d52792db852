#include <gmock/gmock.h>

#include <fstream>
#include "mezzo/tests/cli/invoke.h"
#include "mezzo/tests/cli/photos.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/onnx_builder.h"

namespace mezzo {
namespace {

class OnnxCommand : public testing::Test {
 protected:
  Invocation train_on(const std::string& model, std::vector<std::string> more) const {
    more.insert(more.begin(), {"train", "--json", "--device", "cpu", "--model", model, "--data", photos, "--out",
                               folder.path("run")});
    return invoke(more);
  }

  const ScratchFolder folder;
  const std::string photos = write_photos(folder, "photos", {"red", "green", "blue"}, 12);
};

TEST_F(OnnxCommand, TheCheckpointNeedsNothingElseAndTheResultGoesBack) {
  const std::string file = small_classifier().write(folder.path("net.onnx"));
  const Invocation first = train_on(file, {"--epochs", "10", "--lr", "0.02", "--mean", "0.5", "--deviation", "0.25"});
  ASSERT_EQ(first.code, 0) << first.err;
  std::filesystem::remove(file);
  const Invocation resumed = train_on(file, {"--resume", "--epochs", "20"});
  ASSERT_EQ(resumed.code, 0) << resumed.err;
  EXPECT_EQ(resumed.last_json()["top1"], 100);

  const std::string photo = photos + "/green/3.jpg";
  const Classification expected = TrainedModel(folder.path("run"), RunConfig::parse("precision: fp32")).classify(photo);
  EXPECT_EQ(expected.name, "green");
  for (const std::string& name : {folder.path("out.onnx"), folder.path("out.safetensors")}) {
    ASSERT_EQ(invoke({"export", "--checkpoint", folder.path("run"), "--out", name}).code, 0);
    EXPECT_NEAR(TrainedModel(name, RunConfig::parse("precision: fp32")).classify(photo).probability,
                expected.probability, 1e-5);
    const Invocation measured =
        invoke({"eval", "--json", "--checkpoint", name, "--data", photos, "--html", folder.path("page.html")});
    EXPECT_EQ(measured.last_json()["top1"], 100) << measured.err;
  }
  const Safetensors state = read_safetensors(folder.path("out.safetensors"));
  EXPECT_EQ(state.tensors.size(), 15);
  EXPECT_EQ(state.tensors.at("fc.weight").shape, (Shape{3, 8}));
  EXPECT_EQ(state.tensors.at("conv1.weight").shape, (Shape{8, 3, 3, 3}));
  EXPECT_EQ(
      invoke({"predict", "--checkpoint", folder.path("run"), "--features", folder.path("features.safetensors"), photo})
          .code,
      0);
  EXPECT_EQ(read_safetensors(folder.path("features.safetensors")).tensors.at("features").shape, (Shape{1, 8}));
}

TEST_F(OnnxCommand, AFileForOneBatchSizeThatEndsInASoftmaxTrains) {
  OnnxBuilder net = small_classifier(1, 1);
  net.graph().mutable_output(0)->set_name(net.node("Softmax", {net.graph().output(0).name()}));
  std::ofstream(folder.path("config.json"))
      << R"({"pretrained_cfg": {"mean": [0.5, 0.5, 0.5], "std": [1, 1, 1], "input_size": [3, 224, 224]}})";
  const std::string file = net.write(folder.path("net.onnx"));
  EXPECT_THAT(train_on(file, {"--image-size", "16"}).err, testing::HasSubstr("exported for images of 8x8"));
  const Invocation run = train_on(file, {"--epochs", "1", "--freeze", "backbone"});
  ASSERT_EQ(run.code, 0) << run.err;
  EXPECT_THAT(run.err, testing::HasSubstr("ends in a Softmax"));
  const TrainedModel trained(folder.path("run"));
  EXPECT_EQ(trained.card().statistics.deviation, std::vector<float>(3, 255));
  EXPECT_TRUE(
      is_close(trained.model().parameters()[0].tensor.to(Device::cpu()), OnnxModel(file).parameters()[0].tensor, 0));
}

TEST_F(OnnxCommand, FoldedNormsAreExplainedAndABackboneGetsAHead) {
  OnnxBuilder net;
  net.declare("bn.running_var", "BUFFER", " persistent=True");
  const std::string features = net.node("Tanh", {net.conv("conv", net.input("x", {-1, 1, -1, -1}), 1, 4)});
  net.output(net.node("Flatten", {net.node("GlobalAveragePool", {features})}), {-1, 4});
  const Invocation run = train_on(net.write(folder.path("net.onnx")), {"--epochs", "1", "--image-size", "8"});
  EXPECT_EQ(run.code, 0) << run.err;
  EXPECT_THAT(run.err, testing::AllOf(testing::HasSubstr("folded"), testing::HasSubstr("optimize=False"),
                                      testing::HasSubstr("new head for 3")));
}

TEST_F(OnnxCommand, BenchAndProfileTakeAFile) {
  const std::string file = small_classifier().write(folder.path("net.onnx"));
  EXPECT_GT(invoke({"bench", "step", "--json", "--model", file, "--batch-size", "4"}).last_json()["ms"], 0);
  EXPECT_THAT(invoke({"profile", "--model", file, "--batch-size", "4", "--json"}).out,
              testing::HasSubstr("blocks.0.conv"));
  std::filesystem::resize_file(file, 100);
  EXPECT_EQ(train_on(file, {}).code, 2);
}

TEST_F(OnnxCommand, ANetworkThatMezzoLacksGetsTheLineThatExportsIt) {
  std::filesystem::create_directory(folder.path("regnet"));
  Checkpoint(Linear(1, 1)).save(folder.path("regnet/model.safetensors"));
  std::ofstream(folder.path("regnet/config.json")) << R"({"architecture": "regnety_002"})";
  EXPECT_THAT(train_briefly({"--init", folder.path("regnet")}).err,
              testing::ContainsRegex("regnety_002.*python -c .*torch.onnx.export.*optimize=False"));
}

}  // namespace
}  // namespace mezzo
