#include "mezzo/framework/runtime/portable.h"
#include "mezzo/tests/cli/trained.h"
#include "mezzo/tests/support/pictures.h"
#include "mezzo/vision/config_file.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

using testing::HasSubstr;

class Defaults : public Trained {
 protected:
  // Of two classes.
  Invocation learn(int count, const std::function<std::string(int label, int i)>& file,
                   std::vector<std::string> flags = {}) const {
    for (int i = 0; i < count; ++i)
      folder.write("set/" + std::to_string(i % 2) + "/" + std::to_string(i) + ".png", file(i % 2, i));
    flags.insert(flags.begin(),
                 {"train", "--data", folder.path("set"), "--model", "resnet8", "--out", folder.path("run")});
    return on_device(flags);
  }

  static Image noise(int64_t height, int64_t width, uint64_t key) {
    Image image{height, width, 3};
    for (int64_t i = 0; i < height * width * 3; ++i) image.pixels.push_back(100 + random_bits(key, i) % 40);
    return image;
  }

  // With a red or a blue stripe down the left edge.
  static std::string marked(int64_t height, int64_t width, int label, uint64_t key) {
    Image image = noise(height, width, key);
    for (int64_t pixel = 0; pixel < height * width; ++pixel) {
      if (pixel % width < width / 16) image.pixels[pixel * 3 + 2L * label] = 255;
    }
    return encode_png(image);
  }
};
MEZZO_RUN_ON(Defaults, "cpu", "cuda");

TEST_P(Defaults, OnlyTrainingSmoothsTheLabels) {
  Sequential model;
  const LossFunction loss = make_loss(parse_config("label_smoothing: 0.2", ""), model);
  const Tensor logits = Tensor::from_values({std::log(3.0F), 0}, {1, 2}, DType::kFloat32, device);
  EXPECT_NEAR(loss(logits, Tensor::from_labels({0}, device)).item(), -0.9 * std::log(0.75) - 0.1 * std::log(0.25),
              1e-6);
  model.eval();
  EXPECT_NEAR(loss(logits, Tensor::from_labels({0}, device)).item(), -std::log(0.75), 1e-6);
}

TEST_P(Defaults, BalancingDrawsEachClassAlikeAndEveryImageInTime) {
  ImageSet images{1, 1, 1};
  for (uint8_t i = 0; i < 60; ++i) {
    images.pixels.push_back(i);
    images.labels.push_back(i < 50 ? 0 : i < 57 ? 2 : 5);
  }
  Loader loader(images, device, {.batch_size = 60, .statistics = {{0}, {1}}, .balances_classes = true});
  std::map<float, int> of_image;
  std::map<float, int> of_class;
  for (int epoch = 0; epoch < 50; ++epoch) {
    const Batch batch = loader.next();
    for (const float image : batch.images.values()) ++of_image[image];
    for (const float label : batch.labels.values()) ++of_class[label];
  }
  EXPECT_EQ(of_image.size(), 60);
  for (const float label : {0, 2, 5}) EXPECT_NEAR(of_class[label], 1000, 80);
}

TEST_P(Defaults, ARareClassIsLearntWithBalancingAndMixup) {
  for (int i = 0; i < 408; ++i) {
    Image image = noise(2, 2, i);
    for (size_t at = i < 400 ? 0 : 2; at < image.pixels.size(); at += 3) image.pixels[at] = 255;
    folder.write((i < 400 ? "set/red/" : "set/blue/") + std::to_string(i) + ".png", encode_png(image));
  }
  for (const char* mixup : {"0", "0.2"}) {
    const Invocation run = on_device({"train", "--data", folder.path("set"), "--model", "resnet8", "--class-weights",
                                      "balanced", "--mixup", mixup, "--no-augment", "--epochs", "4"});
    EXPECT_EQ(run.last_json()["top1"], 100) << run.err;
  }
}

TEST_P(Defaults, ArrowsAreNotMirroredEvenInEvaluation) {
  const Invocation run = learn(100, [](int label, int i) { return encode_png(arrow_picture(12, 12, label == 1, i)); });
  EXPECT_THAT(run.err, HasSubstr("Not mirroring the images, as '0' and '1'"));
  EXPECT_EQ(run.last_json()["top1"], 100);
  EXPECT_EQ(on_device({"eval", "--checkpoint", checkpoint, "--tta"}).last_json()["top1"], 100);
}

TEST_P(Defaults, TheEndsOfLongPicturesAreSeen) {
  const Invocation run =
      learn(60, [](int label, int i) { return marked(10, 160, label, i); }, {"--image-size", "4x16"});
  EXPECT_THAT(run.err, HasSubstr("images of 4x16, whole and stretched"));
  EXPECT_EQ(run.last_json()["top1"], 100);
}

TEST_P(Defaults, WithoutAugmentationNothingIsCropped) {
  const Invocation run =
      learn(60, [](int label, int i) { return marked(86, 130, label, i); }, {"--no-augment", "--image-size", "8"});
  EXPECT_EQ(run.last_json()["top1"], 100);
  EXPECT_THAT(invoke({"export", "--checkpoint", checkpoint, "--out", folder.path("a.onnx")}).err,
              testing::AllOf(HasSubstr("EXIF"), HasSubstr("ICC"), HasSubstr("over white"),
                             HasSubstr("stretch it to 8 wide and 8 high with Pillow's bilinear filter; then")));
}

TEST_P(Defaults, TheRangeOfDeepFilesStaysWithTheModel) {
  const auto file = [](int label, int i) {
    return encode_deep_png(2, 2, std::vector<uint16_t>(4, 100 + 91 * label + i / 2));
  };
  EXPECT_EQ(learn(60, file, {"--no-augment"}).last_json()["top1"], 100);
  ASSERT_EQ(invoke({"export", "--checkpoint", checkpoint, "--out", folder.path("a.safetensors")}).code, 0);
  const TrainedModel exported(folder.path("a.safetensors"));
  EXPECT_EQ(exported.card().format.range, (ValueRange{100, 220}));
  for (const int label : {0, 1}) EXPECT_EQ(exported.classify(folder.write("one.png", file(label, 30))).index, label);
}

TEST_P(Defaults, TrainedOnImagesCountInNoLaterStageAndForNoExport) {
  learn_colours();
  const std::string exported = folder.path("a.safetensors");
  ASSERT_EQ(invoke({"export", "--checkpoint", checkpoint, "--out", exported}).code, 0);
  EXPECT_EQ(on_device({"eval", "--checkpoint", exported, "--data", photos}).last_json()["images"], 3);
  ASSERT_EQ(on_device({"train", "--init", exported, "--data", photos, "--seed", "5", "--max-steps", "1", "--out",
                       folder.path("next")})
                .code,
            0);
  EXPECT_EQ(TrainedModel(folder.path("next")).card().record->held_out,
            TrainedModel(checkpoint).card().record->held_out);
}

TEST_P(Defaults, TheLastLineHasTheFigureThatEvalGives) {
  const nlohmann::json end = learn_colours();
  EXPECT_EQ(on_device({"eval", "--checkpoint", folder.path("run")}).last_json()["top1"], end.at("best_top1"));
  EXPECT_EQ(Checkpoint::load(folder.path("run/best.safetensors")).status().steps, end.at("best_step"));
}

TEST_P(Defaults, GivenStatisticsHoldInEitherUnit) {
  for (const auto& [mean, deviation] : {std::pair{"0,0.2,1", "0.4"}, {"0,51,255", "102,102,102"}}) {
    ASSERT_EQ(
        train_briefly({"--data", photos, "--mean", mean, "--deviation", deviation, "--out", folder.path(mean)}).code,
        0);
    const PixelStatistics statistics = TrainedModel(folder.path(mean)).card().statistics;
    EXPECT_THAT(statistics.mean, testing::ElementsAre(0, 51, 255));
    EXPECT_THAT(statistics.deviation, testing::Each(102));
  }
}

}  // namespace
}  // namespace mezzo
