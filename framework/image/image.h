#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "mezzo/framework/image/format.h"

namespace mezzo {

struct Image {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  std::vector<uint8_t> pixels;
};

// A part of a picture, in pixels from its top left corner.
struct Box {
  double left = 0;
  double top = 0;
  double width = 0;
  double height = 0;
};

inline constexpr int64_t kMaxPixelsPerImage = 250'000'000;
inline constexpr int64_t kMaxImageSide = 1'000'000;

// Chooses a part of a picture of that size.
using Framing = std::function<Box(int64_t height, int64_t width)>;

// A file as a viewer shows it: its first frame, upright, in sRGB, on white. It comes as grey (1 channel) or RGB (3).
// These throw InvalidInput with the cause.
Image decode_image(std::span<const uint8_t> file, int64_t channels);
// The part that `framing` chooses, scaled to the format. No more of the file is decoded than that takes.
Image decode_image(std::span<const uint8_t> file, const ImageFormat& format, const Framing& framing);
// Errors name the file.
Image read_image(const std::string& path, const ImageFormat& format, const Framing& framing);
std::vector<uint8_t> read_image_file(const std::string& path);

// Of a picture with more than 8 bits a sample.
struct ValueSpread {
  ValueRange all;
  ValueRange bulk;  // without the lowest and the highest thousandth
};

struct PictureFacts {
  int64_t height = 0;  // upright
  int64_t width = 0;
  std::optional<ValueSpread> spread;
};
// It goes through all the compressed data, at a fraction of the cost of the pixels. Errors name the file.
PictureFacts inspect_image(const std::string& path);

inline constexpr std::string_view kImageFormats = "JPEG, PNG, WebP, BMP, TIFF, GIF, HEIC or AVIF";
// Whether a file whose first 16 bytes are these is one of them.
bool is_decodable(std::span<const uint8_t> start);

// Of 1 to 4 channels.
std::string encode_png(const Image& image);

// The box, scaled. The image has at most 4 channels.
Image resample(Image image, const Box& box, int64_t height, int64_t width,
               Interpolation interpolation = Interpolation::kBilinear);

// Rec. 601's.
constexpr uint8_t luma(const uint8_t* rgb) { return (299 * rgb[0] + 587 * rgb[1] + 114 * rgb[2] + 500) / 1000; }
// Without its last channel, the opacity.
Image on_white(Image image, bool premultiplied = false);
// Between grey and RGB.
Image with_channels(Image image, int64_t channels);

// Grey, RGB or inverted CMYK, as grey or sRGB. A profile that is empty or does not suit the image is ignored.
Image to_srgb(Image image, const std::string& icc_profile);
// CIELAB whose a and b have 128 added. A fourth channel stays as it is.
Image lab_to_srgb(Image image);
bool changes_colours(const std::string& icc_profile, int64_t channels);

}  // namespace mezzo
