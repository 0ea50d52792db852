#pragma once

#include <cstdint>
#include <string_view>

namespace mezzo {

// Both are antialiased, as Pillow's are.
enum class Interpolation : uint8_t { kBilinear, kBicubic };
constexpr std::string_view name_of(Interpolation interpolation) {
  return interpolation == Interpolation::kBicubic ? "bicubic" : "bilinear";
}

// How a picture is brought to the model's size.
struct Resizing {
  // Of a photograph's shorter side, which the middle that is shown outside training spans.
  double crop_share = 0.875;
  Interpolation interpolation = Interpolation::kBilinear;
  // That middle spans the same share of the longer side, and is stretched to the model's shape.
  bool stretches = false;

  bool operator==(const Resizing&) const = default;
};

// What a model is shown of each image.
struct ImageFormat {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  // A photograph is cropped at random for training, and to its middle otherwise. Others are shown whole.
  bool photographs = false;
  Resizing resizing;

  bool operator==(const ImageFormat&) const = default;
};

}  // namespace mezzo
