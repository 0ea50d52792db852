#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace mezzo {

// As Pillow's, of which all but kNearest are antialiased.
enum class Interpolation : uint8_t { kBilinear, kBicubic, kNearest, kLanczos };
inline constexpr std::array<std::string_view, 4> kInterpolationNames = {"bilinear", "bicubic", "nearest", "lanczos"};
constexpr std::string_view name_of(Interpolation filter) { return kInterpolationNames[static_cast<size_t>(filter)]; }

// What is done with a picture of another shape than the model's.
enum class Fit : uint8_t { kCrop, kStretch, kPad };
inline constexpr std::array<std::string_view, 3> kFitNames = {"crop", "stretch", "pad"};
constexpr std::string_view name_of(Fit fit) { return kFitNames[static_cast<size_t>(fit)]; }

// A share above 1 leaves a border.
inline constexpr double kMaxCropShare = 4;

// How a picture is brought to the model's size.
struct Resizing {
  // Outside training, a photograph is fitted to the model's size over this share, and the model sees the middle.
  double crop_share = 0.875;
  Interpolation interpolation = Interpolation::kBilinear;
  Fit fit = Fit::kCrop;
  // Otherwise training sees the same part of a photograph.
  bool crops_at_random = true;
  std::array<uint8_t, 3> fill{};  // of the padding

  bool operator==(const Resizing&) const = default;
};

// The values that show as black and as white, in files of more than 8 bits a sample.
struct ValueRange {
  // Otherwise it is that of the file's type, or 0 to 1 for floating point.
  bool is_set() const { return high > low; }
  bool operator==(const ValueRange&) const = default;

  double low = 0;
  double high = 0;
};

// What a model is shown of each image.
struct ImageFormat {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  // Photographs come in any size, and are cropped as `resizing` says. Other images are only fitted and shifted.
  bool photographs = false;
  Resizing resizing;
  ValueRange range;

  bool operator==(const ImageFormat&) const = default;
};

}  // namespace mezzo
