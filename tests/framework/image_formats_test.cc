#include <gmock/gmock.h>

#include <random>
#include <thread>

#include "mezzo/framework/image/budget.h"
#include "mezzo/framework/image/framing.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/pictures.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

std::vector<std::string> sample_pictures() {
  std::vector<std::string> files = images_in("tests/framework/pictures");
  EXPECT_EQ(files.size(), 17);
  return files;
}

TEST(OtherFormats, ShowTheirFirstFrameUprightAndOnWhite) {
  for (const std::string& file : sample_pictures()) {
    const Image image = decode_image(read_image_file(file), 3);
    ASSERT_EQ((Shape{image.height, image.width}), (Shape{16, 32})) << file;
    for (const auto& [row, column, colour] :
         {std::tuple{3, 6, 0xFF0000}, {3, 25, 0x00FF00}, {12, 6, 0x0000FF}, {12, 25, 0xFFFFFF}}) {
      for (int c = 0; c < 3; ++c)
        EXPECT_NEAR(image.pixels[(row * 32 + column) * 3 + c], colour >> (16 - 8 * c) & 255, 5) << file;
    }
  }
}

TEST(OtherFormats, DamageGivesAPictureOrAnError) {
  std::mt19937 random(5);
  for (const std::string& file : sample_pictures()) {
    const std::vector<uint8_t> whole = read_image_file(file);
    EXPECT_TRUE(refuses([&] { decode_image(std::span(whole).first(std::min<size_t>(whole.size() / 3, 60)), 3); }, {}))
        << file;
    for (int trial = 0; trial < 10; ++trial) {
      std::vector<uint8_t> damaged = whole;
      damaged[random() % damaged.size()] ^= 1 << random() % 8;
      try {
        EXPECT_EQ(decode_image(damaged, {4, 4, 3}, whole_box).pixels.size(), 48);
      } catch (const InvalidInput& error) {
        EXPECT_STRNE(error.what(), "");
      }
    }
  }
}

TEST(Jpeg, AScanThatEndsAFewBytesEarlyIsRead) {
  for (const JpegOptions& options : {JpegOptions(), {.subsampled = true}, {.progressive = true}}) {
    Image picture = gradient_picture(120, 160);
    for (size_t i = 0; i < picture.pixels.size(); ++i) picture.pixels[i] ^= i * i / 7 % 16;
    const std::string whole = encode_jpeg(picture, options);
    const Image expected = decode_image(bytes_of(whole), 3);
    for (const std::string end : {"", "\xFF\xD9"}) {
      const Image image = decode_image(bytes_of(whole.substr(0, whole.size() - 8) + end), 3);
      EXPECT_TRUE(std::equal(image.pixels.begin(), image.pixels.begin() + 100L * 160 * 3, expected.pixels.begin()));
      EXPECT_TRUE(
          refuses([&] { decode_image(bytes_of(whole.substr(0, whole.size() / 2) + end), 3); }, {"damaged JPEG"}));
    }
  }
}

TEST(Resample, BicubicIsPillows) {
  const Image row{1, 6, 1, {0, 0, 200, 200, 40, 255}};
  EXPECT_THAT(resample(row, whole_box(1, 6), 1, 9, Interpolation::kBicubic).pixels,
              testing::ElementsAre(0, 0, 24, 176, 223, 178, 47, 144, 255));
  EXPECT_THAT(resample(row, whole_box(1, 6), 1, 4, Interpolation::kBicubic).pixels,
              testing::ElementsAre(0, 140, 147, 173));
}

TEST(Framing, TheMiddleIsTimms) {
  // It resizes 470x940 to 235x470, and crops from (123, 6).
  const Box box = centre_box(470, 940, {224, 224, 3, true, {0.95}});
  EXPECT_EQ((std::array{box.left, box.top, box.width, box.height}), (std::array{246.0, 12.0, 448.0, 448.0}));
  EXPECT_EQ(centre_box(470, 940, {224, 224, 3, true, {1, Interpolation::kBilinear, Fit::kStretch}}).width, 940);
}

TEST(DecodingBudget, IsNeverOverdrawn) {
  Budget budget(10);
  std::atomic<int> held = 0;
  std::vector<std::jthread> threads;
  for (const int bytes : {3, 4, 6, 7, 99}) {
    threads.emplace_back([&, bytes] {
      for (int i = 0; i < 200; ++i) {
        const std::shared_ptr<void> taken = budget.take(bytes);
        EXPECT_LE(held += std::min(bytes, 10), 10);
        std::this_thread::yield();
        held -= std::min(bytes, 10);
      }
    });
  }
}

}  // namespace
}  // namespace mezzo
