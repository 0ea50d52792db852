#include <gmock/gmock.h>

#include "mezzo/framework/image/framing.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/pictures.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

using testing::ElementsAre;
using Levels = std::vector<uint8_t>;

constexpr uint16_t kExtraSamples = 338;

Levels shown(const std::string& file, int64_t channels = 3) { return decode_image(bytes_of(file), channels).pixels; }

TEST(Tiff, OnlyABandThatSaysSoIsAlpha) {
  const Levels with_infrared = {80, 120, 80, 90};
  EXPECT_THAT(shown(encode_tiff(with_infrared, {4, 2, {{kExtraSamples, 0}}})), ElementsAre(80, 120, 80));
  EXPECT_THAT(shown(encode_tiff(with_infrared, {4, 2})), ElementsAre(80, 120, 80));
  EXPECT_THAT(shown(encode_tiff(with_infrared, {4, 1})), ElementsAre(80, 120, 80));
  EXPECT_THAT(shown(encode_tiff(with_infrared, {4, 2, {{kExtraSamples, 1}}})), ElementsAre(245, 255, 245));
  EXPECT_THAT(shown(encode_tiff(Levels{100, 128}, {2, 1, {{kExtraSamples, 2}}}), 1), ElementsAre(177));
  EXPECT_THAT(shown(encode_tiff(Levels{155, 128}, {2, 0, {{kExtraSamples, 2}}}), 1), ElementsAre(177));
  EXPECT_THAT(shown(encode_tiff<uint16_t>({100 * 257, 128 * 257}, {2, 1, {{kExtraSamples, 2}}}), 1), ElementsAre(177));
}

TEST(Tiff, LabIsUnderDaylight) {
  // White, a grey of L = 50, and sRGB's red, which is (54.3, 80.8, 69.9).
  const auto are_right = testing::Pointwise(testing::FloatNear(3), {255, 255, 255, 119, 119, 119, 255, 0, 0});
  const auto as_floats = [](const Levels& levels) { return std::vector<float>(levels.begin(), levels.end()); };
  EXPECT_THAT(as_floats(shown(encode_tiff(Levels{255, 0, 0, 128, 0, 0, 138, 81, 70}, {3, 8}))), are_right);
  EXPECT_THAT(as_floats(shown(encode_tiff(Levels{255, 128, 128, 128, 128, 128, 138, 209, 198}, {3, 9}))), are_right);
  EXPECT_THAT(shown(encode_tiff<uint16_t>({65535, 0, 0}, {3, 8})), ElementsAre(255, 255, 255));
}

TEST(Tiff, DeepSamplesSpanTheirTypeWhereNoSetGivesARange) {
  EXPECT_THAT(shown(encode_tiff<int16_t>({-32768, 0, 32767}), 1), ElementsAre(0, 128, 255));
  EXPECT_THAT(shown(encode_tiff<float>({0, 0.2F, 1, 7, kNan}), 1), ElementsAre(0, 51, 255, 255, 0));
  EXPECT_THAT(shown(encode_tiff<double>({0.2}), 1), ElementsAre(51));
  EXPECT_THAT(shown(encode_tiff<uint16_t>({0, 65535}, {.photometric = 0}), 1), ElementsAre(255, 0));
}

TEST(Bmp, RunsOfFourBitsMayHaveAnyLength) {
  using std::string_literals::operator""s;
  std::string file = "BM";
  for (const uint32_t field : {0, 0, 66, 40, 7, 2, 4 << 16 | 1, 2, 0, 0, 0, 3, 0, 0, 0x646464, 0xC8C8C8})
    file += bytes_of_number(field);
  // Below: runs of 1, 1 and 2, and three pixels as they are. Above: a move by 2, and a run of 3.
  file += "\1\x10\1\x20\2\x12\0\3\x21\x20\0\0\0\2\2\0\3\x21\0\1"s;
  EXPECT_THAT(shown(file, 1), ElementsAre(255, 255, 200, 100, 200, 255, 255, 100, 200, 100, 200, 200, 100, 200));
  EXPECT_TRUE(refuses([&] { shown(file.substr(0, file.size() - 7)); }, {"cut short"}));
}

class DeepSets : public testing::Test {
 protected:
  // Class a has the first file, and class b the second.
  Dataset set_of(const std::string& name, const std::string& low, const std::string& high) const {
    for (const char* part : {"/train/", "/val/"}) {
      folder.write(name + part + "a/1.tif", low);
      folder.write(name + part + "b/1.tif", high);
    }
    return load_dataset(folder.path(name));
  }

  ScratchFolder folder;
};

TEST_F(DeepSets, SpanTheirOwnRange) {
  const std::vector<std::tuple<std::string, std::string, ValueRange>> sets = {
      {encode_deep_png(1, 2, {100, 124}), encode_deep_png(1, 2, {196, 220}), {100, 220}},
      {encode_tiff<uint16_t>({100, 124}), encode_tiff<uint16_t>({196, 220}), {100, 220}},
      {encode_tiff<int16_t>({-1000, -600}), encode_tiff<int16_t>({600, 1000}), {-1000, 1000}},
      {encode_tiff<int32_t>({-100'000, -60'000}), encode_tiff<int32_t>({60'000, 100'000}), {-1e5, 1e5}},
      {encode_tiff<float>({-2.5F, -1.5F}), encode_tiff<float>({1.5F, 2.5F}), {-2.5, 2.5}}};
  for (int i = 0; const auto& [low, high, range] : sets) {
    const Dataset data = set_of(std::to_string(i++), low, high);
    EXPECT_EQ(data.train.range, range);
    EXPECT_THAT(data.validation.pixels, ElementsAre(0, 0, 0, 51, 51, 51, 204, 204, 204, 255, 255, 255));
  }
}

TEST_F(DeepSets, AreNotCrowdedByAHotPixelOrByMissingData) {
  std::vector<float> low(100, 10);
  std::vector<float> high(100, 20);
  high[0] = 65535;
  low[0] = kNan;
  low[1] = -3.4e38F;
  EXPECT_EQ(set_of("hot", encode_tiff(low), encode_tiff(high)).train.range, (ValueRange{10, 30}));
}

TEST_F(DeepSets, AgreeWithFilesOfEightBitsAmongThem) {
  EXPECT_THAT(set_of("small", encode_tiff(Levels{100}), encode_deep_png(1, 1, {100})).train.pixels, testing::Each(100));
  EXPECT_THAT(set_of("wide", encode_tiff(Levels{100, 200}), encode_deep_png(1, 2, {100 * 257, 200 * 257})).train.pixels,
              ElementsAre(100, 100, 100, 200, 200, 200, 100, 100, 100, 200, 200, 200));
}

TEST(Fitting, PadsAsTimmsBorderDoes) {
  const ImageFormat format{4, 5, 1, true, {1, Interpolation::kNearest, Fit::kPad, false, {7, 7, 7}}};
  const Image wide{2, 10, 1, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20}};
  const Levels expected = {7, 7, 7, 7, 7, 12, 14, 16, 18, 20, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7};
  EXPECT_EQ(fitted(wide, format).pixels, expected);
  const auto framing = [&](int64_t height, int64_t width) { return centre_box(height, width, format); };
  EXPECT_EQ(decode_image(bytes_of(encode_png(wide)), format, framing).pixels, expected);
  // Stored on its side, it is padded where it is narrow once upright.
  const Image turned =
      decode_image(bytes_of(with_orientation(encode_jpeg({10, 2, 1, Levels(20, 99)}), 6)), format, framing);
  EXPECT_THAT(turned.pixels, testing::ElementsAreArray(fitted({2, 10, 1, Levels(20, 99)}, format).pixels));
}

TEST(Resample, LanczosIsPillows) {
  EXPECT_THAT(resample({1, 6, 1, {0, 0, 200, 200, 40, 255}}, whole_box(1, 6), 1, 4, Interpolation::kLanczos).pixels,
              ElementsAre(0, 149, 146, 165));
}

}  // namespace
}  // namespace mezzo
