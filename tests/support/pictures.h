#pragma once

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

// The EXIF data of an orientation from 1 to 8, and a JPEG with it.
std::string orientation_tag(char value);
std::string with_orientation(std::string jpeg, char value);
// An ICC profile with sRGB's primaries and no gamma.
std::string linear_light_profile();

inline std::span<const uint8_t> bytes_of(const std::string& file) {
  return {reinterpret_cast<const uint8_t*>(file.data()), file.size()};
}

}  // namespace mezzo
