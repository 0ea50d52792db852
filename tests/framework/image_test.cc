#include <arpa/inet.h>
#include <zlib.h>

#include <random>

#include "mezzo/framework/image/framing.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/pictures.h"

namespace mezzo {
namespace {

using namespace std::string_literals;
using Pixels = std::vector<uint8_t>;

Image decoded(const std::string& file) { return decode_image(bytes_of(file), 3); }

testing::AssertionResult looks_like(const Image& actual, const Image& expected, int tolerance) {
  if (actual.height != expected.height || actual.width != expected.width || actual.channels != expected.channels)
    return testing::AssertionFailure() << "it is " << actual.width << "x" << actual.height << "x" << actual.channels;
  for (size_t i = 0; i < actual.pixels.size(); ++i) {
    if (std::abs(actual.pixels[i] - expected.pixels[i]) > tolerance)
      return testing::AssertionFailure() << "byte " << i << " is " << +actual.pixels[i] << ", not "
                                         << +expected.pixels[i];
  }
  return testing::AssertionSuccess();
}

std::string big_endian(uint32_t number) {
  number = htonl(number);
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string chunk(const std::string& name, const std::string& content) {
  const std::string both = name + content;
  return big_endian(content.size()) + both + big_endian(crc32_z(0, bytes_of(both).data(), both.size()));
}

// `rows` start with their filter bytes. `before` and `after` are chunks around the pixels.
std::string png(uint32_t width, uint32_t height, char bits, char mode, const std::string& rows,
                const std::string& before = "", const std::string& after = "", char interlaced = 0) {
  std::string packed(compressBound(rows.size()), '\0');
  uLongf size = packed.size();
  compress(reinterpret_cast<Bytef*>(packed.data()), &size, bytes_of(rows).data(), rows.size());
  return "\x89PNG\r\n\x1A\n" +
         chunk("IHDR", big_endian(width) + big_endian(height) + std::string{bits, mode, 0, 0, interlaced}) + before +
         chunk("IDAT", packed.substr(0, size)) + after + chunk("IEND", "");
}

TEST(Png, EveryModeAndDepthShowsAsInAViewer) {
  const std::string palette = chunk("PLTE", "\x0A\x14\x1E\xC8\x64\x32");
  const std::pair<std::string, Pixels> cases[] = {
      {png(2, 1, 1, 0, "\0\x40"s), {0, 0, 0, 255, 255, 255}},
      {png(2, 1, 2, 0, "\0\x60"s), {85, 85, 85, 170, 170, 170}},
      {png(2, 1, 4, 0, "\0\x1F"s), {17, 17, 17, 255, 255, 255}},
      {png(2, 1, 8, 0, "\0\x07\x09"s, chunk("tRNS", "\0\x09"s)), {7, 7, 7, 255, 255, 255}},
      {png(2, 1, 8, 0, "\0\x07\0\x09"s, "", "", 1), {7, 7, 7, 9, 9, 9}},
      {png(1, 1, 16, 0, "\0\x80\x80"s), {128, 128, 128}},
      {png(1, 1, 8, 0, "\0\x80"s, chunk("gAMA", big_endian(100'000))), {186, 186, 186}},
      {png(1, 1, 16, 2, "\0\x10\x10\x20\x20\x30\x30"s), {16, 32, 48}},
      {png(2, 1, 1, 3, "\0\x40"s, palette), {10, 20, 30, 200, 100, 50}},
      {png(2, 1, 8, 3, "\0\0\x01"s, palette + chunk("tRNS", "\0"s)), {255, 255, 255, 200, 100, 50}},
      {png(1, 1, 8, 4, "\0\0\x80"s), {127, 127, 127}},
      {png(2, 1, 8, 6, "\0\x01\x02\x03\0\x01\x02\x03\xFF"s), {255, 255, 255, 1, 2, 3}},
      {png(1, 1, 16, 6, "\0\xFF\xFF\0\0\0\0\x80\x80"s), {255, 127, 127}},
  };
  for (const auto& [file, pixels] : cases) EXPECT_EQ(decoded(file).pixels, pixels);
}

TEST(Png, FollowsEachOrientationBeforeOrAfterThePixels) {
  const Pixels upright[] = {{1, 2, 3, 4, 5, 6}, {3, 2, 1, 6, 5, 4}, {6, 5, 4, 3, 2, 1}, {4, 5, 6, 1, 2, 3},
                            {1, 4, 2, 5, 3, 6}, {4, 1, 5, 2, 6, 3}, {6, 3, 5, 2, 4, 1}, {3, 6, 2, 5, 1, 4}};
  for (char tag = 1; tag <= 8; ++tag) {
    const std::string exif = chunk("eXIf", orientation_tag(tag));
    const std::string rows = "\0\1\2\3\0\4\5\6"s;
    for (const std::string& file : {png(3, 2, 8, 0, rows, exif), png(3, 2, 8, 0, rows, "", exif)})
      EXPECT_TRUE(
          looks_like(decode_image(bytes_of(file), 1), {tag > 4 ? 3 : 2, tag > 4 ? 2 : 3, 1, upright[tag - 1]}, 0))
          << +tag;
  }
}

TEST(Jpeg, EveryModeAndDepthShowsAsInAViewer) {
  const Image colour = gradient_picture(40, 56);
  const Image grey = with_channels(colour, 1);
  for (const JpegOptions& options : std::vector<JpegOptions>{{},
                                                             {.progressive = true},
                                                             {.arithmetic = true},
                                                             {.lossless = true},
                                                             {.bits = 12},
                                                             {.lossless = true, .bits = 16}}) {
    EXPECT_TRUE(looks_like(decoded(encode_jpeg(colour, options)), colour, 3));
    EXPECT_TRUE(looks_like(decoded(encode_jpeg(grey, options)), with_channels(grey, 3), 1));
  }
  EXPECT_TRUE(looks_like(decoded(encode_jpeg({1, 1, 4, {200, 100, 50, 128}})), {1, 1, 3, {100, 50, 25}}, 2));
}

TEST(Jpeg, AColourProfileIsApplied) {
  // With linear light, a stored 128 shows as sRGB's 188.
  const Image grey{1, 1, 3, {128, 128, 128}};
  EXPECT_TRUE(
      looks_like(decoded(encode_jpeg(grey, {.icc_profile = linear_light_profile()})), {1, 1, 3, {188, 188, 188}}, 1));
  EXPECT_TRUE(looks_like(decoded(encode_jpeg(grey, {.icc_profile = "no profile at all"})), grey, 0));
}

TEST(Jpeg, StrayBytesAreNoDamageButLostPixelsAre) {
  const Image picture = gradient_picture(64, 64);
  const std::string whole = encode_jpeg(picture);
  std::string stray = whole;
  stray.insert(stray.find("\xFF\xDA"), "stray");
  for (const std::string& file : {stray, whole + "a motion photo's video", whole.substr(0, whole.size() - 2)})
    EXPECT_EQ(decoded(file).pixels, decoded(whole).pixels);
  // A baseline file may lack its last block, but not its last few.
  for (const std::string& file : {whole, stray})
    EXPECT_TRUE(refuses([&] { decoded(file.substr(0, file.size() - 120)); }, {"damaged JPEG"}));
  for (const std::string& file :
       {encode_jpeg(picture, {.progressive = true}), encode_jpeg(picture, {.arithmetic = true})})
    EXPECT_TRUE(refuses([&] { decoded(file.substr(0, file.size() - 60)); }, {"damaged JPEG"}));
}

TEST(Jpeg, APartIsThatPartOfTheUprightWhole) {
  const std::string plain = encode_jpeg(gradient_picture(150, 210), {.subsampled = true});
  for (uint64_t key = 0; key < 64; ++key) {
    const std::string file = with_orientation(plain, static_cast<char>(1 + key % 8));
    const Image whole = decoded(file);
    ASSERT_EQ(whole.height, key % 8 < 4 ? 150 : 210);
    const Box box = random_box(whole.height, whole.width, 0.08, key);
    const ImageFormat format{key < 32 ? 8 : 60, key < 32 ? 11 : 70, 3};
    EXPECT_TRUE(looks_like(decode_image(bytes_of(file), format, [&](int64_t, int64_t) { return box; }),
                           resample(whole, box, format.height, format.width), 3))
        << key;
  }
}

TEST(Decode, RefusesByName) {
  std::string huge = encode_jpeg(gradient_picture(8, 8));
  huge.replace(huge.find("\xFF\xC0") + 5, 4, "\xF0\x01\xF0\x01");
  EXPECT_TRUE(refuses([&] { decoded(huge); }, {"61441x61441", "250000000"}));
  EXPECT_TRUE(refuses([] { decoded(png(2'000'000, 2'000'000, 8, 2, "")); }, {"2000000x2000000"}));
  EXPECT_TRUE(refuses([] { decoded(png(240'000'000, 1, 8, 2, "")); }, {"240000000x1", "on a side"}));
  EXPECT_TRUE(refuses([] { decoded("RIFF1234WEBPVP8 "); }, {"WebP"}));
  EXPECT_TRUE(refuses([] { decoded(""); }, {"empty"}));
}

TEST(Resample, AveragesWhatItShrinksAndInterpolatesWhatItGrows) {
  Image stripes{8, 24, 1};
  for (int i = 0; i < 8 * 24; ++i) stripes.pixels.push_back(i % 24 < 4 || i % 24 >= 20 ? 255 : i % 2 * 100);
  EXPECT_EQ(resample(stripes, centre_box(8, 24, {2, 2, 1}), 2, 2).pixels, Pixels(4, 50));
  EXPECT_EQ(resample({1, 2, 1, {0, 100}}, whole_box(1, 2), 1, 4).pixels, (Pixels{0, 25, 75, 100}));
}

TEST(Resample, DoesNotDependOnWhereItsMemoryLies) {
  // Every average lies half-way between two bytes, so the last bit of any weight shows.
  for (int64_t step = 6; step < 200; step += 2) {
    Image stripes{1, 10 * step, 1};
    for (int i = 0; i < stripes.width; ++i) stripes.pixels.push_back(i % 2 * 201);
    const Pixels averages = resample(stripes, whole_box(1, stripes.width), 1, 10).pixels;
    ASSERT_EQ(Pixels(averages.begin() + 1, averages.end() - 1), Pixels(8, averages[1])) << step;
  }
}

TEST(Framing, ARandomBoxKeepsToItsAreaShapeAndPicture) {
  double least = 1;
  double most = 0;
  for (uint64_t key = 0; key < 2000; ++key) {
    const Box box = random_box(375, 500, 0.08, key);
    ASSERT_TRUE(box.left >= 0 && box.top >= 0 && box.left + box.width <= 500 && box.top + box.height <= 375);
    ASSERT_NEAR(std::log(box.width / box.height), 0, std::log(4.0 / 3) + 0.01);
    least = std::min(least, box.width * box.height / 500 / 375);
    most = std::max(most, box.width * box.height / 500 / 375);
  }
  EXPECT_NEAR(least, 0.08, 0.005);
  EXPECT_GT(most, 0.9);
  EXPECT_NEAR(random_box(1, 9000, 0.08, 0).width, 4.0 / 3, 1e-9);
}

}  // namespace
}  // namespace mezzo
