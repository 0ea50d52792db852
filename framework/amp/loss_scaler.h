#pragma once

#include <algorithm>
#include <cstdint>

namespace mezzo {

struct LossScaleOptions {
  float initial = 65536;
  // Halve on overflow, and double after `growth_interval` clean steps in a row. Otherwise the scale stays.
  bool dynamic = true;
  int32_t growth_interval = 2000;
  // The limits of a dynamic scale. They widen to take in `initial`.
  float floor = 1;
  float cap = 0x1p24F;
  // Training halts after this many skips in a row that a smaller scale cannot cure.
  int32_t patience = 16;

  static constexpr LossScaleOptions fixed(float scale) { return {.initial = scale, .dynamic = false}; }
  // Steps that are not finite are still skipped.
  static constexpr LossScaleOptions none() { return fixed(1); }
};

// The scaler's state and rule. It lives in device memory, where one thread advances it.
struct LossScaler {
  float scale = 1;
  int32_t clean_steps = 0;
  int32_t futile_skips = 0;

  // For a step that is skipped whatever the scale.
  constexpr void stall() { ++futile_skips; }

  constexpr void advance(const LossScaleOptions& options, bool overflow) {
    const float floor = options.dynamic ? std::min(options.floor, options.initial) : scale;
    const float cap = options.dynamic ? std::max(options.cap, options.initial) : scale;
    if (overflow) {
      if (scale <= floor) ++futile_skips;
      scale = std::max(scale / 2, floor);
      clean_steps = 0;
      return;
    }
    futile_skips = 0;
    if (++clean_steps < options.growth_interval) return;
    scale = std::min(scale * 2, cap);
    clean_steps = 0;
  }
};

}  // namespace mezzo
