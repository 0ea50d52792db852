#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace mezzo {

struct Image {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  std::vector<uint8_t> pixels;
};

inline constexpr int64_t kMaxPixelsPerImage = 250'000'000;

// A JPEG or PNG file, as grey (1 channel) or RGB (3). Throws InvalidInput with the cause.
Image decode_image(std::span<const uint8_t> file, int64_t channels);

// The largest square about the centre, scaled to `size` with an antialiased bilinear filter.
Image fit_to_square(const Image& image, int64_t size);

}  // namespace mezzo
