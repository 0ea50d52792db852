#pragma once

#include "mezzo/framework/data/mixing.h"
#include "mezzo/framework/image/image.h"

namespace mezzo {

// One edit of RandAugment (Cubuk et al., 2020), with the fourteen kinds and their ranges as torchvision has them.
struct RandAugmentOp {
  enum Kind : uint8_t {
    kNone,
    kShearX,
    kShearY,
    kShiftX,
    kShiftY,
    kRotate,
    kColour,
    kSharpness,
    // These map each level to another.
    kBrightness,
    kPosterize,
    kSolarize,
    kContrast,
    kAutoContrast,
    kEqualize,
  };
  static constexpr int kPerImage = 2;
  static constexpr int kLevels = 256;
  static constexpr float kMaxMagnitude = 30;

  MEZZO_PORTABLE static RandAugmentOp draw(uint64_t key, int number, float magnitude) {
    const uint64_t bits = random_bits(key, 1000 + number);  // beyond the draws of the crop
    return {static_cast<Kind>(bits % (kEqualize + 1)), (bits >> 63 != 0 ? -magnitude : magnitude) / kMaxMagnitude};
  }

  MEZZO_PORTABLE bool maps_levels() const { return kind >= kBrightness; }
  MEZZO_PORTABLE bool counts_levels() const { return kind >= kContrast; }

  // From `other` towards `own` and beyond.
  MEZZO_PORTABLE uint8_t enhanced(float own, float other) const {
    return static_cast<uint8_t>(fminf(fmaxf(other + (1 + 0.9F * amount) * (own - other), 0), 255));
  }

  // `counts` is [channels, levels].
  MEZZO_PORTABLE uint8_t new_level(const int* counts, int channels, int channel, int level) const {
    const auto value = static_cast<float>(level);
    if (kind == kBrightness) return enhanced(value, 0);
    if (kind == kPosterize) return level & (0xFF << static_cast<int>(rintf(4 * fabsf(amount))));
    if (kind == kSolarize) return value >= 255 * (1 - fabsf(amount)) ? 255 - level : level;
    const int* own = counts + int64_t{channel} * kLevels;
    int total = 0;
    int below = 0;
    int lowest = kLevels;
    int highest = 0;
    int64_t grey = 0;
    for (int other = 0; other < kLevels; ++other) {
      total += own[other];
      below += other < level ? own[other] : 0;
      lowest = own[other] > 0 && other < lowest ? other : lowest;
      highest = own[other] > 0 ? other : highest;
      for (int c = 0; c < channels; ++c)
        grey += int64_t{counts[c * kLevels + other]} * other *
                (channels == 1 ? 1000
                 : c == 0      ? 299
                 : c == 1      ? 587
                               : 114);
    }
    if (kind == kContrast) return enhanced(value, static_cast<float>(grey) / 1000 / static_cast<float>(total));
    const int step = kind == kEqualize ? (total - own[highest]) / 255 : highest - lowest;
    if (step == 0 || level < lowest) return level;
    const int mapped = kind == kEqualize ? (below + step / 2) / step : (level - lowest) * 255 / step;
    return mapped < 255 ? mapped : 255;
  }

  Kind kind;
  float amount;  // from -1 to 1
};

// One edit of one image of 1 or 3 channels.
struct RandAugmentPass {
  MEZZO_PORTABLE RandAugmentPass(RandAugmentOp of, const uint8_t* source, uint8_t* target, int rows, int columns,
                                 int colours)
      : edit(of), from(source), to(target), height(rows), width(columns), channels(colours) {
    const float angle = edit.kind == RandAugmentOp::kRotate ? edit.amount * 0.5235988F : 0;
    const float shift = edit.amount * 150 / 331;
    straight = cosf(angle);
    x_by_y = edit.kind == RandAugmentOp::kShearX ? 0.3F * edit.amount : -sinf(angle);
    y_by_x = edit.kind == RandAugmentOp::kShearY ? 0.3F * edit.amount : sinf(angle);
    x_shift = edit.kind == RandAugmentOp::kShiftX ? truncf(shift * static_cast<float>(width)) : 0;
    y_shift = edit.kind == RandAugmentOp::kShiftY ? truncf(shift * static_cast<float>(height)) : 0;
  }

  // `levels` is new_level() as [channels, levels].
  MEZZO_PORTABLE void write_pixel(int pixel, const uint8_t* levels) const {
    const int row = pixel / width;
    const int column = pixel - row * width;
    const int first = pixel * channels;
    const int source = edit.kind <= RandAugmentOp::kRotate ? moved_from(row, column) : first;
    // All loads come before the first store, so that a GPU has them in flight together.
    uint8_t rgb[3] = {128, 128, 128};
    for (int c = 0; c < 3; ++c) rgb[c] = source >= 0 && c < channels ? from[source + c] : rgb[c];
    const uint8_t grey = channels == 3 ? luma(rgb) : rgb[0];
    const bool sharpens =
        edit.kind == RandAugmentOp::kSharpness && row > 0 && row + 1 < height && column > 0 && column + 1 < width;
    for (int c = 0; c < 3; ++c) {
      if (c >= channels) break;
      if (edit.maps_levels()) rgb[c] = levels[c * RandAugmentOp::kLevels + rgb[c]];
      if (edit.kind == RandAugmentOp::kColour) rgb[c] = edit.enhanced(rgb[c], grey);
      if (sharpens) rgb[c] = edit.enhanced(rgb[c], blurred(first + c));
    }
    for (int c = 0; c < 3; ++c) {
      if (c < channels) to[first + c] = rgb[c];
    }
  }

  MEZZO_PORTABLE float blurred(int place) const {
    int sum = 4 * from[place];
    for (int near = 0; near < 9; ++near) sum += from[place + ((near / 3 - 1) * width + near % 3 - 1) * channels];
    return rintf(static_cast<float>(sum) / 13);
  }

  // The place of the nearest pixel, or -1 outside the image.
  MEZZO_PORTABLE int moved_from(int row, int column) const {
    const float middle_y = static_cast<float>(height - 1) / 2;
    const float middle_x = static_cast<float>(width - 1) / 2;
    const float y = static_cast<float>(row) - middle_y;
    const float x = static_cast<float>(column) - middle_x;
    const int h = static_cast<int>(rintf(straight * y + y_by_x * x + middle_y + y_shift));
    const int w = static_cast<int>(rintf(straight * x + x_by_y * y + middle_x + x_shift));
    return h >= 0 && h < height && w >= 0 && w < width ? (h * width + w) * channels : -1;
  }

  RandAugmentOp edit;
  const uint8_t* from;
  uint8_t* to;
  int height;
  int width;
  int channels;
  float straight;
  float x_by_y;
  float y_by_x;
  float x_shift;
  float y_shift;
};

}  // namespace mezzo
