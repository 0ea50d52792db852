#include <gmock/gmock.h>

#include "mezzo/tests/cli/trained.h"

namespace mezzo {
namespace {

using Recipes = Trained;
MEZZO_RUN_ON(Recipes, "cpu", "cuda");

TEST_P(Recipes, TheAverageIsWhatIsValidatedAndUsedAndFrozenLayersStay) {
  learn_colours();
  const nlohmann::json end =
      on_device({"train", "--init", checkpoint, "--data", write_photos(folder, "two", {"red", "blue"}, 10), "--ema",
                 "0.9", "--freeze", "backbone", "--epochs", "1", "--lr", "0.1", "--out", folder.path("next")})
          .last_json();
  const std::string next = folder.path("next/last.safetensors");
  EXPECT_NEAR(on_device({"eval", "--checkpoint", next}).last_json()["loss"].get<double>(),
              end["validation_loss"].get<double>(), 2e-3);
  const Checkpoint saved = Checkpoint::load(next);
  const Checkpoint used(TrainedModel(next).model());
  EXPECT_TRUE(used.tensors.at("fc.weight") == saved.tensors.at("run/average/fc.weight"));
  EXPECT_FALSE(used.tensors.at("fc.weight") == saved.tensors.at("fc.weight"));
  for (const char* name : {"conv1.weight", "bn1.running_mean"})
    EXPECT_TRUE(used.tensors.at(name) == Checkpoint::load(checkpoint).tensors.at(name));
}

TEST_P(Recipes, LearnsSeveralLabelsFromATable) {
  std::string table = "id,tags\n";
  for (uint32_t i = 0; i < 48; ++i) {
    folder.write_image("all/" + std::to_string(i) + ".png", 4, 4, (i & 1) * 0xC00000 + (i & 2) * 0x6000 + i);
    table += std::to_string(i) + "," + ((i & 1) != 0 ? "red " : "") + ((i & 2) != 0 ? "green" : "") + "\n";
  }
  const Invocation run = on_device({"train", "--data", folder.write("tags.csv", table), "--multi-label", "--model",
                                    "resnet8", "--no-augment", "--batch-size", "16", "--epochs", "25",
                                    "--class-weights", "balanced", "--out", folder.path("run")});
  ASSERT_EQ(run.code, 0) << run.err;
  EXPECT_EQ(run.last_json()["mean_ap"], 100);
  EXPECT_EQ(on_device({"eval", "--checkpoint", checkpoint, "--html", folder.path("a.html")}).last_json()["mean_ap"],
            100);
  const nlohmann::json top =
      on_device({"predict", "--checkpoint", checkpoint, folder.path("all/3.png")}).last_json()["top"];
  ASSERT_EQ(top.size(), 2);
  EXPECT_GT(top[1]["probability"], 0.7);
}

TEST_P(Recipes, ClassWeightsSaveARareClassAndItsLossIsNamed) {
  // Nothing tells the classes apart but their numbers, on a third of the images.
  for (uint32_t i = 0; i < 96; ++i) {
    const std::string name = std::to_string(i) + ".png";
    folder.write_image((i < 8 ? "set/train/rare/" : "set/train/usual/") + name, 2, 2, i < 32 ? 0xFFFFFF : 0);
    if (i < 2)
      folder.write_image((i == 0 ? "set/val/rare/" : "set/val/usual/") + name, 2, 2, i == 0 ? 0xFEFEFE : 0x010101);
  }
  const auto never_right = [&](const char* weights) {
    return on_device({"train", "--data", folder.path("set"), "--model", "resnet8", "--no-augment", "--batch-size", "96",
                      "--epochs", "60", "--lr", "0.05", "--class-weights", weights})
        .last_json()["never_right"]
        .dump();
  };
  EXPECT_EQ(never_right("equal"), R"(["rare"])");
  EXPECT_EQ(never_right("balanced"), "[]");
}

TEST_P(Recipes, TheHeatMapIsWhereTheEvidenceLies) {
  Dataset data{.train = {24, 24, 1}, .classes = {"dark", "light"}};
  for (int32_t i = 0; i < 64; ++i) {
    data.train.labels.push_back(i % 2);
    for (int pixel = 0; pixel < 24 * 24; ++pixel)
      data.train.pixels.push_back(pixel / 24 / 8 * 3 + pixel % 24 / 8 == i / 2 % 9 ? 255 * (i % 2) : 128);
  }
  data.validation = data.train;
  manual_seed(0);
  ResNet model("resnet8", {2, 1});
  model.to(device);
  AdamW optimizer(model, {.lr = 3e-3F});
  TrainingRun run({.folder = folder.path("run")});
  run.card = {"resnet8"};
  run.train(model, optimizer, data,
            [](const Tensor& logits, const Tensor& labels) { return cross_entropy(logits, labels); },
            {.epochs = 6, .batch_size = 16, .augment = false});
  const TrainedModel trained(checkpoint, RunConfig::parse("device: '" + device.name() + "'"));
  for (const int64_t square : {0, 2, 7}) {
    const auto place =
        static_cast<int64_t>(argmax(reshape(trained.heat_map(data.train, 2 * square + 1, 1), {-1})).item());
    EXPECT_LE(std::abs(place / 6 * 2 - square / 3 * 4 - 1), 3) << square;
    EXPECT_LE(std::abs(place % 6 * 2 - square % 3 * 4 - 1), 3) << square;
  }
}

}  // namespace
}  // namespace mezzo
