#include <gmock/gmock.h>

#include <set>

#include "mezzo/framework/data/rand_augment.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/pictures.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Augmenting);

// Image i is all 10 * i, and of class i.
ImageSet flat_images() {
  ImageSet images{9, 7, 1};
  for (int32_t i = 0; i < 8; ++i) {
    images.pixels.insert(images.pixels.end(), 63, 10 * i);
    images.labels.push_back(i);
  }
  return images;
}

TEST_P(Augmenting, TargetsAreTheSharesOfThePixels) {
  for (const Augmentation& augmentation : {Augmentation{.mixup = 0.8F}, {.cutmix = 1}, {0.2F, 1}}) {
    Loader loader(flat_images(), device,
                  {.batch_size = 4, .statistics = {{0}, {10}}, .augmentation = augmentation, .classes = 8});
    std::set<float> shares;
    for (int i = 0; i < 20; ++i) {
      const Batch batch = loader.next();
      const Tensor classes = Tensor::from_values({0, 1, 2, 3, 4, 5, 6, 7}, {8}, DType::kFloat32, device);
      EXPECT_TRUE(is_close(sum_along(batch.labels * classes, 1), mean_along(reshape(batch.images, {4, -1}), 1), 1e-5));
      EXPECT_NEAR(sum(batch.labels).item(), 4, 1e-5);
      shares.insert(max_along(batch.labels, 1).values()[0]);
    }
    EXPECT_GE(shares.size(), 8);
  }
}

TEST(MixingShares, FollowTheBetaDistribution) {
  for (const double alpha : {0.01, 0.2, 1.0, 8.0}) {
    double sum = 0;
    double squares = 0;
    for (uint64_t key = 0; key < 20'000; ++key) {
      const double share = KeyedDraws{random_bits(1, key)}.beta(alpha) - 0.5;
      sum += share / 20'000;
      squares += share * share / 20'000;
    }
    EXPECT_NEAR(sum, 0, 0.012);
    EXPECT_NEAR(squares * 4 * (2 * alpha + 1), 1, 0.04);
  }
}

std::vector<uint8_t> with_op(RandAugmentOp edit, const Image& image) {
  std::vector<int> counts(256);
  for (const uint8_t level : image.pixels) ++counts[level];
  std::vector<uint8_t> levels(256);
  for (int level = 0; level < 256 && edit.maps_levels(); ++level)
    levels[level] = edit.new_level(counts.data(), 1, 0, level);
  std::vector<uint8_t> result(image.pixels.size());
  const RandAugmentPass pass(edit, image.pixels.data(), result.data(), image.height, image.width, 1);
  for (int pixel = 0; pixel < std::ssize(result); ++pixel) pass.write_pixel(pixel, levels.data());
  return result;
}

// The values are torchvision's.
TEST(RandAugment, EachEditDoesWhatItsNameSays) {
  using testing::ElementsAre;
  const Image image{3, 3, 1, {20, 40, 60, 80, 201, 120, 140, 160, 180}};
  EXPECT_THAT(with_op({RandAugmentOp::kShiftX, -1}, image), ElementsAre(128, 20, 40, 128, 80, 201, 128, 140, 160));
  EXPECT_THAT(with_op({RandAugmentOp::kShiftY, 1}, image), ElementsAre(80, 201, 120, 140, 160, 180, 128, 128, 128));
  EXPECT_THAT(with_op({RandAugmentOp::kBrightness, 0.5}, image), ElementsAre(29, 58, 87, 116, 255, 174, 203, 232, 255));
  EXPECT_THAT(with_op({RandAugmentOp::kSharpness, -1}, image), ElementsAre(20, 40, 60, 80, 145, 120, 140, 160, 180));
  EXPECT_THAT(with_op({RandAugmentOp::kPosterize, 1}, image), ElementsAre(16, 32, 48, 80, 192, 112, 128, 160, 176));
  EXPECT_THAT(with_op({RandAugmentOp::kSolarize, 0.5}, image), ElementsAre(20, 40, 60, 80, 54, 120, 115, 95, 75));
  EXPECT_THAT(with_op({RandAugmentOp::kContrast, -0.5}, image), ElementsAre(61, 72, 83, 94, 160, 116, 127, 138, 149));
  EXPECT_THAT(with_op({RandAugmentOp::kAutoContrast, 1}, image), ElementsAre(0, 28, 56, 84, 255, 140, 169, 197, 225));
  Image larger{32, 32, 1};
  for (int i = 0; i < 1024; ++i) larger.pixels.push_back(i * i / 4200);
  EXPECT_EQ(with_op({RandAugmentOp::kEqualize, 1}, larger)[500], 125);
  EXPECT_EQ(with_op({RandAugmentOp::kRotate, 1}, larger)[300], 17);
}

TEST_P(Augmenting, BatchesDependOnTheirPlaceAloneAndAreTheCpus) {
  const Image picture = gradient_picture(37, 45);
  ImageSet images{37, 45, 3};
  for (int32_t i = 0; i < 64; ++i) {
    images.pixels.insert(images.pixels.end(), picture.pixels.begin(), picture.pixels.end());
    images.labels.push_back(i % 5);
  }
  const LoaderOptions options{.batch_size = 64, .augment = true, .augmentation = {0.4F, 1, 11}, .classes = 5};
  Loader loader(images, device, options);
  Batch batch;
  CapturedStep step(device, [&] { batch = loader.next(); });
  for (int64_t i = 0; i < 5; ++i) {
    step();
    Loader fresh(images, Device::cpu(), options);
    fresh.seek(i);
    const Batch expected = fresh.next();
    EXPECT_TRUE(is_close(batch.labels, expected.labels, 1e-5));
    // A level or a place may round the other way.
    EXPECT_TRUE(is_close_overall(batch.images.values(), expected.images.values(), device.is_cuda() ? 0.01 : 0));
  }
  const auto first_with = [&](float magnitude) {
    return Loader(images, device, {.batch_size = 64, .augmentation = {.randaugment = magnitude}})
        .next()
        .images.values();
  };
  EXPECT_FALSE(is_close_overall(first_with(11), first_with(0), 0.1));
}

}  // namespace
}  // namespace mezzo
