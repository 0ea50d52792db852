#pragma once

#include <algorithm>
#include <cmath>

#include "mezzo/framework/image/format.h"
#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

// The filter along one axis: each output position averages `count` source positions, under a triangle, Keys's cubic or
// Lanczos's window that widens with the reduction.
struct AxisFilter {
  // It scales `span` positions from `from`, in an axis of `source_length`, to `size`.
  AxisFilter(int64_t source_length, double from, double span, int64_t size, Interpolation interpolation)
      : length(source_length),
        start(from),
        step(span / static_cast<double>(size)),
        kind(interpolation),
        lobes(kind == Interpolation::kLanczos   ? 3
              : kind == Interpolation::kBicubic ? 2
                                                : 1),
        radius(kind == Interpolation::kNearest ? 0.5 : std::max(step, 1.0) * lobes),
        count(std::min(length, static_cast<int64_t>(std::ceil(2 * radius)))) {}

  struct Footprint {
    // Before the weights are scaled to a sum of 1.
    MEZZO_PORTABLE float weight(int k) const {
      const float x = fabsf(static_cast<float>(k) - centre) * slope;
      if (kind == Interpolation::kBilinear) return fmaxf(1 - x, 0);
      if (kind == Interpolation::kBicubic)
        return x < 1 ? (1.5F * x - 2.5F) * x * x + 1 : x < 2 ? ((2.5F - 0.5F * x) * x - 4) * x + 2 : 0;
      if (kind == Interpolation::kNearest || x < 1e-4F) return 1;
      const float angle = 3.14159265F * x;
      return x < 3 ? 3 * sinf(angle) * sinf(angle / 3) / (angle * angle) : 0;
    }

    int64_t first;
    float centre;  // counted from `first`
    float slope;
    Interpolation kind;
  };

  MEZZO_PORTABLE Footprint at(int64_t position) const {
    const double centre = start + (static_cast<double>(position) + 0.5) * step - 0.5;
    const int64_t first = std::clamp<int64_t>(static_cast<int64_t>(floor(centre - radius)) + 1, 0, length - count);
    return {first, static_cast<float>(centre - static_cast<double>(first)), static_cast<float>(lobes / radius), kind};
  }

  int64_t length;
  double start;
  double step;
  Interpolation kind;
  int lobes;
  double radius;
  int64_t count;
};

}  // namespace mezzo
