// FP8's two formats and the rule for its scales, which both back ends share.

#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "mezzo/framework/runtime/device/overflow_flag.h"

namespace mezzo {

struct Fp8Format {
  static constexpr uint8_t kNan = 0x7F;

  constexpr bool is_e4m3() const { return mantissa_bits == 3; }
  constexpr float smallest() const { return 1 / static_cast<float>(1 << (bias - 1 + mantissa_bits)); }

  // To nearest even. A finite value saturates, and inf becomes NaN, so that it still reaches the result.
  uint8_t encode(float value) const {
    if (!is_finite(value)) return kNan;
    const float size = std::min(std::abs(value), largest);
    const int dropped = 23 - mantissa_bits;
    const auto bits = std::bit_cast<uint32_t>(size);
    const float units = size / smallest();
    const uint32_t code =
        units < static_cast<float>(1 << mantissa_bits)
            ? static_cast<uint32_t>(std::nearbyint(units))
            : ((bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped) - ((127 - bias) << mantissa_bits);
    return static_cast<uint8_t>(code | (std::signbit(value) ? 0x80 : 0));
  }

  float decode(uint8_t code) const {
    const int exponent = (code & 0x7F) >> mantissa_bits;
    const int fraction = code & ((1 << mantissa_bits) - 1);
    const int units = exponent == 0 ? fraction : fraction + (1 << mantissa_bits);
    float size = std::ldexp(static_cast<float>(units) * smallest(), std::max(exponent - 1, 0));
    if (size > largest) size = fraction == 0 ? INFINITY : NAN;
    return code >= 0x80 ? -size : size;
  }

  // For a tensor with that maximum. It is a power of 2, so scaling rounds nothing.
  MEZZO_PORTABLE float scale_for(float maximum) const {
    if (maximum == 0) return 1;
    return std::bit_cast<float>(std::bit_cast<uint32_t>(largest / headroom / maximum) & 0x7F800000U);
  }

  int mantissa_bits;
  int bias;
  float largest;
  // A scale leaves room for the maximum to grow by this factor.
  float headroom;
  // A maximum that falls by this factor takes most values below the normal range.
  float collapse;
};

constexpr Fp8Format e4m3() { return {3, 7, 448, 2, 0x1p10F}; }
constexpr Fp8Format e5m2() { return {2, 15, 57344, 8, 0x1p20F}; }

// The tensors of a site. For a matmul the first two are its operands.
enum class Fp8Tensor : uint8_t { kInput, kWeight, kGradient };
inline constexpr int64_t kFp8TensorsPerSite = 3;

constexpr Fp8Format format_of(Fp8Tensor tensor) { return tensor == Fp8Tensor::kGradient ? e5m2() : e4m3(); }

// A step in which a larger share of one tensor is clipped is skipped.
inline constexpr float kFp8MostClipped = 1e-4F;

// The amax that a step's casts have seen of one tensor, and what they clipped. All are floats, for ranks to average.
struct Fp8Amax {
  float maximum = 0;  // of the finite sizes
  float clipped = 0;
  float count = 0;
};

// What earlier steps have left of one tensor.
struct Fp8Scale {
  constexpr bool is_trusted() const { return trusted != 0; }

  constexpr bool fails(const Fp8Amax& seen, const Fp8Format& format) const {
    return seen.clipped > seen.count * kFp8MostClipped ||
           (is_trusted() && seen.maximum > 0 && seen.maximum * format.collapse < maximum);
  }

  // After an update.
  constexpr void follow(const Fp8Amax& seen, const Fp8Format& format) {
    if (seen.count == 0) return;
    const bool is_steady =
        seen.maximum > 0 && seen.maximum <= maximum * format.headroom * 0.75F && seen.maximum * 64 >= maximum;
    maximum = is_steady ? std::max(seen.maximum, maximum * 0.95F) : seen.maximum;
    trusted = is_steady ? 1 : 0;
    failures *= 0.995F;
  }

  // After a step that was skipped for any scale. One clipped tensor hides the growth of those after it, so all are
  // measured again.
  constexpr void give_up(const Fp8Amax& seen, const Fp8Format& format) {
    const bool failed = fails(seen, format);
    failed_maximum = failed ? seen.maximum : 0;
    failed_share = failed ? seen.clipped / seen.count : 0;
    if (failed) ++failures;
    trusted = 0;
  }

  // Three failures close together reach this, and so does one in every 100 steps.
  constexpr bool keeps_failing() const { return failures >= 2.5F; }

  float maximum = 0;
  // While it is 0, each cast first measures its tensor, and so clips nothing.
  float trusted = 0;
  float failures = 0;  // older ones count less
  // Of the last such step; 0 if this tensor was not its cause.
  float failed_maximum = 0;
  float failed_share = 0;
};

}  // namespace mezzo
