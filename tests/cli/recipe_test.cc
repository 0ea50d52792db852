#include <gmock/gmock.h>

#include "mezzo/framework/runtime/portable.h"
#include "mezzo/tests/cli/trained.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/pictures.h"
#include "mezzo/vision/config_file.h"
#include "mezzo/vision/recipe.h"
#include "mezzo/vision/test_views.h"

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

TEST_P(Recipes, TheSpeedRunLearnsAndEvalGivesItsFigure) {
  if (!std::filesystem::exists("examples/configs")) GTEST_SKIP() << "not run from the project's root";
  // Noise, with one channel brighter in each class.
  for (size_t i = 0; i < 30; ++i) {
    Image image = gradient_picture(9, 9);
    for (size_t k = 0; k < image.pixels.size(); ++k)
      image.pixels[k] = random_bits(i << 32, k) % 128 + (k % 3 == i % 3 ? 127 : 0);
    folder.write("noise/" + std::to_string(i % 3) + "/" + std::to_string(i) + ".jpg", encode_jpeg(image));
  }
  std::vector<std::string> arguments{"train", "--config", "examples/configs/cifar10_speedrun.textproto"};
  arguments.insert(arguments.end(), {"--data", folder.path("noise"), "--out", folder.path("run")});
  arguments.insert(arguments.end(), {"--epochs", "3", "--batch-size", "24", "--loss-scale", "64"});
  const Invocation run = on_device(arguments);
  ASSERT_EQ(run.code, 0) << run.err;
  EXPECT_EQ(run.last_json()["top1"], 100);
  EXPECT_THAT(run.out, testing::ContainsRegex(R"("epoch":2,[^}]*"top1":null)"));
  EXPECT_NEAR(on_device({"eval", "--checkpoint", checkpoint}).last_json()["loss"].get<double>(),
              run.last_json()["validation_loss"].get<double>(), 2e-3);
  arguments.emplace_back("--resume");
  EXPECT_THAT(on_device(arguments).err, testing::Not(testing::HasSubstr("Changed")));
}

TEST_P(Recipes, Fp8TrainsExplainsItselfAndIsMeasured) {
  if (!supports(device, Precision::kFp8)) GTEST_SKIP() << "this GPU has no FP8";
  const Invocation run =
      on_device({"train", "--data", photos, "--model", "vit_tiny", "--image-size", "4", "--max-steps", "2",
                 "--precision", "fp8", "--layer-precision", "blocks.0.mlp=fp8", "--explain", "--numerics-every", "2"});
  ASSERT_EQ(run.code, 0) << run.err;
  EXPECT_EQ(run.last_json()["precision"], "fp8");
  EXPECT_GT(run.last_json()["loss_scale"], 1);
  EXPECT_THAT(run.err, testing::HasSubstr("blocks.0.mlp.fc1 linear\n    fp8: "));
  EXPECT_THAT(run.err, testing::HasSubstr("blocks.1.mlp.fc1 linear\n    fp16: it is too small"));
  EXPECT_THAT(run.out,
              testing::ContainsRegex(R"("fp8_tensor"[^}]*"blocks.0.mlp.fc2"[^}]*"gradient"[^}]*"e5m2_flushed")"));
}

TEST(ConfigGroups, EachParameterGetsTheFirstThatNamesIt) {
  Sequential model(Linear(1, 1), Linear(1, 1));
  model.to(Device::cpu(), Precision::kFp32);
  const auto optimizer_of = [&](const std::string& groups) {
    config::Run run = parse_config(
        "model: 'resnet8' precision: fp32 schedule { decay: constant warmup: 0 }"
        "optimizer { lr: 1 momentum: 0 nesterov: false weight_decay: 0 " +
            groups + "}",
        "test");
    resolve_optimizer(run);
    return make_optimizer(run, model, 1);
  };
  Optimizer optimizer = optimizer_of(
      "group { parameters: '1.bias' kind: adamw lr_factor: 0.25 } group { parameters: ['*.bias', '1.*'] "
      "lr_factor: 2 weight_decay: 0.5 }");
  Tensor loss = Tensor::zeros({});
  for (const auto& [name, parameter] : model.parameters()) {
    parameter.fill(1);
    loss = loss + sum(parameter) * 3;
  }
  optimizer.backward(loss);
  optimizer.step();
  std::vector<float> weights;
  for (const auto& [name, parameter] : model.parameters()) weights.push_back(parameter.item());
  EXPECT_THAT(weights, testing::Pointwise(testing::FloatNear(1e-6F), {-2.0F, -6.0F, -6.0F, 0.75F}));
  EXPECT_EQ(optimizer.status().lr, 1);
  EXPECT_TRUE(refuses([&] { optimizer_of("group { parameters: 'fc.*' }"); }, {"'fc.*'", "no such parameter"}));
}

TEST_P(Recipes, TestViewsAreWeighedAsStated) {
  Lambda corner([](const Tensor& x) { return slice(reshape(x, {1, 9}), 1, 0, 1); });
  const Tensor image = Tensor::from_values({1, 2, 4, 8, 16, 32, 64, 128, 256}, {1, 3, 3, 1}, DType::kFloat32, device);
  EXPECT_EQ(averaged_over(config::Views::mirror)(corner, image).item(), 2.5F);
  // Each of the four shifted views has the centre in its corner.
  EXPECT_EQ(averaged_over(config::Views::mirror_and_shift)(corner, image).item(), 2.5F / 2 + 16.0F / 2);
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
  // Nothing tells the classes apart but their numbers, on a third of the images. Both have every tint, without which
  // batch norm would divide by next to nothing, and the outcome would hang on the seed.
  constexpr uint32_t kTints[] = {0, 0x280000, 0x2800, 0x28};
  for (uint32_t i = 0; i < 96; ++i) {
    const std::string name = std::to_string(i) + ".png";
    folder.write_image((i < 8 ? "set/train/rare/" : "set/train/usual/") + name, 2, 2,
                       (i < 32 ? 0xC8C8C8 : 0) + kTints[i % 4]);
    if (i < 2)
      folder.write_image((i == 0 ? "set/val/rare/" : "set/val/usual/") + name, 2, 2, i == 0 ? 0xC9C9C9 : 0x010101);
  }
  const auto never_right = [&](const char* weights) {
    return on_device({"train", "--data", folder.path("set"), "--model", "resnet8", "--no-augment", "--batch-size", "96",
                      "--epochs", "60", "--lr", "0.05", "--label-smoothing", "0", "--class-weights", weights})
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
