#pragma once

#include <map>
#include <span>
#include <string>

#include "mezzo/framework/image/image.h"

namespace mezzo {

// RGB that changes smoothly, and differently along each axis.
Image gradient_picture(int64_t height, int64_t width);

struct JpegOptions {
  bool subsampled = false;
  bool progressive = false;
  bool arithmetic = false;
  bool lossless = false;
  int bits = 8;
  std::string icc_profile;
};
// Of 1, 3 or 4 channels; the last are inverted CMYK.
std::string encode_jpeg(const Image& image, const JpegOptions& options = {});

// Of grey samples.
std::string encode_deep_png(int64_t height, int64_t width, const std::vector<uint16_t>& samples);
// Of 24 bits, and the same bytes with any version of any library.
std::string encode_bmp(const Image& image);

struct TiffLayout {
  uint32_t bands = 1;
  uint32_t photometric = 1;
  std::map<uint16_t, uint32_t> more_tags;
};
// One uncompressed row. The sample format is 1 for unsigned, 2 for signed and 3 for floating point.
std::string encode_tiff(std::string_view samples, uint32_t bits, uint32_t sample_format, const TiffLayout& layout);
template <class Sample>
std::string encode_tiff(const std::vector<Sample>& samples, const TiffLayout& layout = {}) {
  return encode_tiff({reinterpret_cast<const char*>(samples.data()), samples.size() * sizeof(Sample)},
                     8 * sizeof(Sample),
                     std::is_floating_point_v<Sample> ? 3
                     : std::is_signed_v<Sample>       ? 2
                                                      : 1,
                     layout);
}

// The low `bytes` of a number, little-endian.
std::string bytes_of_number(uint32_t value, size_t bytes = 4);

// A white arrow somewhere on dark noise, which `key` decides.
Image arrow_picture(int64_t height, int64_t width, bool points_right, uint64_t key);

// The EXIF data of an orientation from 1 to 8, and a JPEG with it.
std::string orientation_tag(char value);
std::string with_orientation(std::string jpeg, char value);
// An ICC profile with sRGB's primaries and no gamma.
std::string linear_light_profile();

inline std::span<const uint8_t> bytes_of(const std::string& file) {
  return {reinterpret_cast<const uint8_t*>(file.data()), file.size()};
}

}  // namespace mezzo
