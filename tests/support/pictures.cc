#include "mezzo/tests/support/pictures.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <lcms2.h>
#include <turbojpeg.h>
#include <zlib.h>

#include <memory>

#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

using namespace std::string_literals;

Image gradient_picture(int64_t height, int64_t width) {
  Image image{height, width, 3};
  for (int64_t y = 0; y < height; ++y) {
    for (int64_t x = 0; x < width; ++x) {
      for (const int64_t value : {255 * x / width, 255 * y / height, int64_t{90}}) image.pixels.push_back(value);
    }
  }
  return image;
}

std::string encode_jpeg(const Image& image, const JpegOptions& options) {
  const std::unique_ptr<void, decltype(&tj3Destroy)> encoder(tj3Init(TJINIT_COMPRESS), tj3Destroy);
  tj3Set(encoder.get(), TJPARAM_QUALITY, 100);
  tj3Set(encoder.get(), TJPARAM_SUBSAMP,
         image.channels == 1  ? TJSAMP_GRAY
         : options.subsampled ? TJSAMP_420
                              : TJSAMP_444);
  tj3Set(encoder.get(), TJPARAM_PROGRESSIVE, static_cast<int>(options.progressive));
  tj3Set(encoder.get(), TJPARAM_ARITHMETIC, static_cast<int>(options.arithmetic));
  tj3Set(encoder.get(), TJPARAM_LOSSLESS, static_cast<int>(options.lossless));
  std::vector<uint8_t> profile(options.icc_profile.begin(), options.icc_profile.end());
  if (!profile.empty()) tj3SetICCProfile(encoder.get(), profile.data(), profile.size());

  unsigned char* jpeg = nullptr;
  size_t size = 0;
  const auto compress = [&]<class Sample>(auto function, Sample) {
    std::vector<Sample> samples(image.pixels.size());
    for (size_t i = 0; i < samples.size(); ++i) samples[i] = image.pixels[i] * ((1 << options.bits) - 1) / 255;
    const int format = image.channels == 1 ? TJPF_GRAY : image.channels == 3 ? TJPF_RGB : TJPF_CMYK;
    EXPECT_EQ(function(encoder.get(), samples.data(), image.width, 0, image.height, format, &jpeg, &size), 0)
        << tj3GetErrorStr(encoder.get());
  };
  if (options.bits == 8) compress(tj3Compress8, uint8_t{});
  if (options.bits == 12) compress(tj3Compress12, int16_t{});
  if (options.bits == 16) compress(tj3Compress16, uint16_t{});
  const std::unique_ptr<void, decltype(&tj3Free)> release(jpeg, tj3Free);
  return {jpeg, jpeg + size};
}

std::string bytes_of_number(uint32_t value, size_t bytes) { return {reinterpret_cast<const char*>(&value), bytes}; }

std::string encode_deep_png(int64_t height, int64_t width, const std::vector<uint16_t>& samples) {
  const auto big = [](uint32_t value) { return bytes_of_number(htonl(value)); };
  const auto chunk = [&](const std::string& body) {
    return big(body.size() - 4) + body + big(crc32_z(0, bytes_of(body).data(), body.size()));
  };
  std::string rows;
  for (int64_t i = 0; i < height * width; ++i) rows += (i % width == 0 ? "\0"s : "") + big(samples[i]).substr(2);
  uLongf size = compressBound(rows.size());
  std::string packed(size, '\0');
  compress(reinterpret_cast<Bytef*>(packed.data()), &size, bytes_of(rows).data(), rows.size());
  return "\x89PNG\r\n\x1A\n" + chunk("IHDR" + big(width) + big(height) + "\x10\0\0\0\0"s) +
         chunk("IDAT" + packed.substr(0, size)) + chunk("IEND");
}

std::string encode_bmp(const Image& image) {
  std::string rows;
  for (int64_t y = image.height - 1; y >= 0; --y) {
    for (int64_t i = 0; i < 3 * image.width; ++i)
      rows += static_cast<char>(image.pixels[(y * image.width + i / 3) * 3 + 2 - i % 3]);
    rows.append(image.width % 4, '\0');
  }
  std::string file = "BM";
  for (const int64_t field : {54 + std::ssize(rows), 0L, 54L, 40L, image.width, image.height, 24L << 16 | 1})
    file += bytes_of_number(field);
  return file + std::string(24, '\0') + rows;
}

std::string encode_tiff(std::string_view samples, uint32_t bits, uint32_t sample_format, const TiffLayout& layout) {
  const uint32_t size = samples.size();
  std::map<uint16_t, uint32_t> tags = layout.more_tags;
  tags.insert({{256, size * 8 / bits / layout.bands},
               {257, 1},
               {258, bits},
               {262, layout.photometric},
               {273, 8},
               {277, layout.bands},
               {279, size},
               {339, sample_format}});
  std::string file = "II*\0"s + bytes_of_number(8 + size) + std::string(samples) + bytes_of_number(tags.size(), 2);
  for (const auto& [tag, value] : tags)
    file += bytes_of_number(tag, 2) + bytes_of_number(4, 2) + bytes_of_number(1) + bytes_of_number(value);
  return file + bytes_of_number(0);
}

Image arrow_picture(int64_t height, int64_t width, bool points_right, uint64_t key) {
  const int64_t length = height / 2 + static_cast<int64_t>(random_bits(key, 0) % (height / 4));
  const auto left = static_cast<int64_t>(random_bits(key, 1) % (width - length));
  const auto middle = length / 2 + static_cast<int64_t>(random_bits(key, 2) % (height - length));
  Image image{height, width, 3};
  for (int64_t i = 0; i < height * width * 3; ++i) {
    const int64_t from_tip = points_right ? left + length - i / 3 % width : i / 3 % width - left;
    const bool is_in = from_tip >= 0 && from_tip <= length &&
                       std::abs(i / 3 / width - middle) <= (2 * from_tip <= length ? from_tip : 0);
    image.pixels.push_back(is_in ? 255 : random_bits(~key, i) % 64);
  }
  return image;
}

std::string orientation_tag(char value) {
  return "MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0"s + value + std::string(6, '\0');
}

std::string with_orientation(std::string jpeg, char value) {
  const std::string exif = "Exif\0\0"s + orientation_tag(value);
  return jpeg.insert(2, "\xFF\xE1\0"s + static_cast<char>(exif.size() + 2) + exif);
}

std::string linear_light_profile() {
  const cmsCIExyY white{0.3127, 0.329, 1};
  const cmsCIExyYTRIPLE primaries{{0.64, 0.33, 1}, {0.3, 0.6, 1}, {0.15, 0.06, 1}};
  cmsToneCurve* linear = cmsBuildGamma(nullptr, 1);
  cmsToneCurve* curves[] = {linear, linear, linear};
  cmsHPROFILE profile = cmsCreateRGBProfile(&white, &primaries, curves);
  std::string bytes(4096, '\0');
  cmsUInt32Number size = bytes.size();
  cmsSaveProfileToMem(profile, bytes.data(), &size);
  cmsCloseProfile(profile);
  cmsFreeToneCurve(linear);
  return bytes.substr(0, size);
}

}  // namespace mezzo
