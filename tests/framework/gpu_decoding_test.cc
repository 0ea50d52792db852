#include <cmath>

#include "mezzo/framework/image/cutout.h"
#include "mezzo/framework/image/framing.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/pictures.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

// The noise is in brightness alone, which subsampling keeps. It shows a filter that is off by part of a pixel.
Image grainy_picture(int64_t height, int64_t width) {
  Image image = gradient_picture(height, width);
  for (size_t i = 0; i < image.pixels.size(); ++i) image.pixels[i] = image.pixels[i] / 2 + random_bits(0, i / 3) % 128;
  return image;
}

std::vector<std::string> plain_files() {
  const Image picture = grainy_picture(101, 131);
  std::vector<std::string> files = {encode_jpeg(picture), encode_jpeg(with_channels(picture, 1))};
  for (char tag = 1; tag <= 8; ++tag)
    files.push_back(with_orientation(encode_jpeg(grainy_picture(64 + 9 * tag, 150), {.subsampled = true}), tag));
  return files;
}

std::vector<std::string> other_files() {
  const Image picture = grainy_picture(80, 90);
  const std::string whole = encode_jpeg(picture);
  return {encode_jpeg(picture, {.progressive = true}),
          encode_jpeg(picture, {.arithmetic = true}),
          encode_jpeg(picture, {.lossless = true}),
          encode_jpeg(picture, {.bits = 12}),
          encode_jpeg(picture, {.icc_profile = linear_light_profile()}),
          encode_jpeg({80, 90, 4, std::vector<uint8_t>(size_t{80} * 90 * 4, 200)}),
          whole.substr(0, whole.size() - 2)};
}

TEST(PlainJpeg, IsBaselineGreyOrYCbCrInSrgb) {
  const auto is_plain = [](const std::string& file) {
    return cutout_of_plain_jpeg(bytes_of(file), {8, 8, 3}, whole_box).has_value();
  };
  for (const std::string& file : plain_files()) EXPECT_TRUE(is_plain(file));
  for (const std::string& file : other_files()) EXPECT_FALSE(is_plain(file));
  EXPECT_FALSE(is_plain("\xFF\xD8\xFF no header \xFF\xD9"));
}

class DecodingOnGpu : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (!IsSkipped() && !Loader(set_of(plain_files()), device, {.batch_size = 1}).decodes_on_gpu())
      GTEST_SKIP() << "nvJPEG is missing, or the GPU has no JPEG engines";
  }

  ImageSet set_of(const std::vector<std::string>& files, int64_t channels = 3) const {
    ImageSet images{48, 56, channels, {}, std::vector<int32_t>(files.size()), {}, true};
    for (const std::string& file : files)
      images.files.push_back(folder.write(std::to_string(images.files.size()), file));
    return images;
  }

  // Four epochs of crops, as bytes.
  std::vector<float> pixels_of(const ImageSet& images, int64_t batch_size, bool on_gpu) const {
    const PixelStatistics as_they_are{std::vector<float>(images.channels, 0), std::vector<float>(images.channels, 1)};
    Loader loader(images, device, {batch_size, true, true, 5, as_they_are, 0.08F, on_gpu});
    Batch batch;
    CapturedStep step(device, [&] { batch = loader.next(); });
    std::vector<float> all;
    for (int64_t i = 0; i < 4 * loader.batches_per_epoch(); ++i) {
      step();
      std::ranges::copy(batch.images.values(), std::back_inserter(all));
    }
    return all;
  }

  ScratchFolder folder;
};

TEST_F(DecodingOnGpu, GivesTheCpusPicturesWhateverTheBatch) {
  std::vector<std::string> files = plain_files();
  std::ranges::move(other_files(), std::back_inserter(files));
  for (const int64_t channels : {3, 1}) {
    const ImageSet images = set_of(files, channels);
    const std::vector<float> expected = pixels_of(images, images.size(), false);
    const std::vector<float> actual = pixels_of(images, images.size(), true);
    // Two decoders may each round the transform, the chroma and the colours differently.
    for (size_t i = 0; i < actual.size(); ++i) ASSERT_NEAR(actual[i], expected[i], 4) << i;
    EXPECT_TRUE(is_close_overall(actual, expected, 0.01));
    EXPECT_TRUE(pixels_of(images, 1, true) == actual);
  }
}

TEST_F(DecodingOnGpu, TakesABatchOfMorePixelsThanItHoldsAtOnce) {
  const ImageSet images = set_of(std::vector(5, encode_jpeg(gradient_picture(2500, 2500), {.subsampled = true})));
  EXPECT_TRUE(is_close_overall(pixels_of(images, 5, true), pixels_of(images, 5, false), 0.01));
}

TEST_F(DecodingOnGpu, FiltersColoursBicubicallyAndPassesOverABadFile) {
  std::vector<std::string> files = plain_files();
  ImageSet images = set_of(files);
  images.resizing = {0.95, Interpolation::kBicubic};
  EXPECT_TRUE(is_close_overall(pixels_of(images, 5, true), pixels_of(images, 5, false), 0.01));
  files[3].resize(files[3].size() / 2);
  std::atomic<int64_t> bad = -1;
  Loader(set_of(files), device,
         {.batch_size = 5, .shuffle = false, .on_unreadable = [&](int64_t image, const std::string&) { bad = image; }})
      .next();
  EXPECT_EQ(bad, 3);
}

TEST_F(DecodingOnGpu, NamesAFileThatIsCutShort) {
  std::vector<std::string> files = plain_files();
  files[3].resize(files[3].size() / 2);
  const ImageSet images = set_of(files);
  EXPECT_TRUE(
      refuses([&] { Loader(images, device, {images.size(), false}).next(); }, {folder.path("3"), "damaged JPEG"}));
}

}  // namespace
}  // namespace mezzo
