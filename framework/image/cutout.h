#pragma once

#include <optional>

#include "mezzo/framework/image/image.h"

namespace mezzo {

// How the stored picture gives the upright one: its own axes are reversed first, and then swapped.
struct Orientation {
  // Where a pixel of a stored picture of that size lies in the upright one.
  constexpr int64_t place_of(int64_t row, int64_t column, int64_t height, int64_t width) const {
    const int64_t y = reverses_rows ? height - 1 - row : row;
    const int64_t x = reverses_columns ? width - 1 - column : column;
    return transposes ? x * height + y : y * width + x;
  }

  bool reverses_columns;
  bool reverses_rows;
  bool transposes;
};

// How an image is made from a stored picture: the box is scaled to `height` by `width`, and then turned.
struct Cutout {
  int64_t stored_height;
  int64_t stored_width;
  Box box;
  int64_t height;
  int64_t width;
  Orientation orientation;
  Interpolation interpolation;
};

// From the headers alone. Empty unless the file is a whole baseline JPEG, grey or YCbCr, whose colours are sRGB's,
// and it needs no padding.
std::optional<Cutout> cutout_of_plain_jpeg(std::span<const uint8_t> file, ImageFormat format, const Framing& framing);

}  // namespace mezzo
