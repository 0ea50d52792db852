#include <numeric>
#include <set>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Loading);

// Each image's label is its number, and its pixels count up from 1.
ImageSet numbered(int32_t count, int64_t side) {
  ImageSet images{side, side, 1, {}, std::vector<int32_t>(count)};
  std::iota(images.labels.begin(), images.labels.end(), 0);
  for (int64_t i = 0; i < count * side * side; ++i) images.pixels.push_back(i % (side * side) + 1);
  return images;
}

TEST_P(Loading, EachEpochHasEachImageOnceInANewOrder) {
  for (const int32_t count : {1, 2, 17, 64, 1000}) {
    Loader loader(numbered(count, 1), device, {.batch_size = count});
    const std::vector<float> first = loader.next().labels.values();
    EXPECT_EQ(std::set(first.begin(), first.end()).size(), count);
    EXPECT_EQ(std::ranges::max(first), count - 1);
    EXPECT_TRUE(count <= 2 || first != loader.next().labels.values());
    loader.seek(0);
    EXPECT_EQ(first, loader.next().labels.values());
  }
}

TEST_P(Loading, InOrderItNormalisesAndFillsTheLastBatch) {
  Loader loader({1, 1, 2, {10, 7, 30, 7, 10, 7, 30, 7}, {5, 6, 7, 8}}, device, {.batch_size = 3, .shuffle = false});
  EXPECT_EQ(loader.batches_per_epoch(), 2);
  EXPECT_TRUE(has_values(loader.next().images, {-1, 0, 1, 0, -1, 0}));
  EXPECT_TRUE(has_values(loader.next().labels, {8, -1, -1}));
}

TEST_P(Loading, AugmentationReachesEveryShiftAndMirror) {
  const LoaderOptions options{.batch_size = 3000, .augment = true, .statistics = {{0}, {1}}};
  const Tensor batch = Loader(numbered(3000, 11), device, options).next().images;
  const std::vector<float> pixels = batch.values();
  std::set<std::pair<float, float>> seen;
  for (size_t centre = 60; centre < pixels.size(); centre += 121)
    seen.emplace(pixels[centre], pixels[centre + 1] - pixels[centre]);
  EXPECT_EQ(seen.size(), 9 * 9 * 2);
  EXPECT_EQ(*seen.begin(), std::pair(13.0F, -1.0F));
  EXPECT_EQ(*seen.rbegin(), std::pair(109.0F, 1.0F));
  EXPECT_EQ(pixels, Loader(numbered(3000, 11), Device::cpu(), options).next().images.values());
}

TEST_P(Loading, ShiftsKeepToTheirLimitAndReflect) {
  const LoaderOptions options{.batch_size = 500,
                              .augment = true,
                              .statistics = {{0}, {1}},
                              .augmentation = {.max_shift = 1, .reflects_shifts = true}};
  ImageSet row = numbered(500, 2);
  row.height = 1;
  row.width = 4;
  const std::vector<float> pixels = Loader(row, device, options).next().images.values();
  std::set<std::vector<float>> seen;
  for (auto first = pixels.begin(); first != pixels.end(); first += 4) seen.emplace(first, first + 4);
  EXPECT_EQ(seen, (std::set<std::vector<float>>{
                      {1, 2, 3, 4}, {2, 3, 4, 3}, {2, 1, 2, 3}, {4, 3, 2, 1}, {3, 4, 3, 2}, {3, 2, 1, 2}}));
}

TEST_P(Loading, AlternateMirroringTurnsEachImageInEachEpoch) {
  Loader loader(numbered(64, 2), device,
                {.batch_size = 64,
                 .augment = true,
                 .statistics = {{0}, {1}},
                 .augmentation = {.max_shift = 0, .alternates_mirroring = true}});
  std::vector<float> earlier;
  for (int epoch = 0; epoch < 4; ++epoch) {
    const Batch batch = loader.next();
    const std::vector<float> pixels = batch.images.values();
    std::vector<float> corners(64);
    for (size_t row = 0; const float image : batch.labels.values())
      corners[static_cast<size_t>(image)] = pixels[4 * row++];
    EXPECT_NEAR(static_cast<double>(std::ranges::count(corners, 2)), 32, 16);
    for (size_t image = 0; image < earlier.size(); ++image) EXPECT_EQ(corners[image] + earlier[image], 3);
    earlier = corners;
  }
}

TEST_P(Loading, EvaluationCountsEachImageOnce) {
  // The two channels are the logits. Of five images, the last two are wrong.
  const ImageSet images{1, 1, 2, {1, 0, 0, 1, 1, 0, 1, 0, 0, 1}, {0, 1, 0, 1, 0}};
  Lambda model([](const Tensor& x) { return reshape(x, {-1, 2}); });
  for (const int64_t batch_size : {1, 2, 5, 9}) {
    Loader loader(images, device, {.batch_size = batch_size, .shuffle = false, .statistics = {{0, 0}, {1, 1}}});
    const Evaluation result = evaluate(
        model, loader, [](const Tensor& logits, const Tensor& labels) { return cross_entropy(logits, labels); });
    EXPECT_EQ(result.images, 5);
    EXPECT_EQ(result.top1, 60);
    EXPECT_NEAR(result.loss, 0.313262 + 0.4, 1e-6);
    EXPECT_TRUE(model.is_training());
  }
}

}  // namespace

}  // namespace mezzo
