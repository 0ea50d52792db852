#include <gmock/gmock.h>

#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

// The model hands its pixels on as logits.
Evaluation scores_of(ImageSet images, Device device) {
  Lambda model([](const Tensor& x) { return reshape(x, {x.size(0), -1}); });
  images.height = images.channels = 1;
  images.width = std::ssize(images.pixels) / images.size();
  Loader loader(images, device, {.batch_size = 3, .shuffle = false, .statistics = {{5}, {1}}});
  return evaluate(model, loader, [&](const Tensor& logits, const Tensor& labels) {
    return images.is_multi_label() ? binary_cross_entropy_with_logits(logits, labels) : cross_entropy(logits, labels);
  });
}

MEZZO_DEVICE_SUITE(Scoring);

TEST_P(Scoring, CountsEachClass) {
  const Evaluation result =
      scores_of({.pixels = {9, 1, 2, 3, 4, 5, 9, 1, 2, 3, 4, 5, 1, 9, 2, 3, 4, 5, 9, 2, 1, 3, 4, 5, 1, 9, 2, 3, 4, 5},
                 .labels = {0, 0, 0, 1, 1}},
                device);
  EXPECT_DOUBLE_EQ(result.top1, 60);
  EXPECT_DOUBLE_EQ(result.top5, 80);
  EXPECT_DOUBLE_EQ(result.balanced_accuracy, (200 / 3.0 + 50) / 2);
  EXPECT_DOUBLE_EQ(result.classes[0].precision(), 200 / 3.0);
  EXPECT_TRUE(std::isnan(result.classes[2].recall()) && std::isnan(result.mean_ap));
}

TEST_P(Scoring, GivesTheAveragePrecisionOfSeveralLabels) {
  const Evaluation result = scores_of(
      {.pixels = {9, 5, 8, 5, 7, 5, 1, 5}, .labels = {1, 0, 2, 0}, .label_sets = {2, {{}, {0}, {0, 1}}}}, device);
  EXPECT_EQ(result.images, 4);
  EXPECT_DOUBLE_EQ(result.classes[0].average_precision, (100 + 200 / 3.0) / 2);
  EXPECT_DOUBLE_EQ(result.classes[1].average_precision, 25);
  EXPECT_NEAR(result.loss,
              (std::log1p(std::exp(-4)) * 2 + std::log1p(std::exp(3)) + std::log1p(std::exp(-2)) + 4 * std::log(2)) / 8,
              1e-6);
}

}  // namespace
}  // namespace mezzo
