#pragma once

#include <algorithm>
#include <cmath>

#include "mezzo/framework/image/format.h"
#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

// The filter along one axis: each output position averages `count` source positions, under a triangle or Keys's cubic
// that widens with the reduction.
struct AxisFilter {
  // It scales `span` positions from `from`, in an axis of `source_length`, to `size`.
  AxisFilter(int64_t source_length, double from, double span, int64_t size, Interpolation interpolation)
      : length(source_length),
        start(from),
        step(span / static_cast<double>(size)),
        is_cubic(interpolation == Interpolation::kBicubic),
        radius(std::max(step, 1.0) * (is_cubic ? 2 : 1)),
        count(std::min(length, static_cast<int64_t>(std::ceil(2 * radius)))) {}

  struct Footprint {
    // Before the weights are scaled to a sum of 1.
    MEZZO_PORTABLE float weight(int k) const {
      const float x = fabsf(static_cast<float>(k) - centre) * slope;
      if (!is_cubic) return fmaxf(1 - x, 0);
      return x < 1 ? (1.5F * x - 2.5F) * x * x + 1 : x < 2 ? ((2.5F - 0.5F * x) * x - 4) * x + 2 : 0;
    }

    int64_t first;
    float centre;  // counted from `first`
    float slope;
    bool is_cubic;
  };

  MEZZO_PORTABLE Footprint at(int64_t position) const {
    const double centre = start + (static_cast<double>(position) + 0.5) * step - 0.5;
    const int64_t first = std::clamp<int64_t>(static_cast<int64_t>(floor(centre - radius)) + 1, 0, length - count);
    return {first, static_cast<float>(centre - static_cast<double>(first)),
            static_cast<float>((is_cubic ? 2 : 1) / radius), is_cubic};
  }

  int64_t length;
  double start;
  double step;
  bool is_cubic;
  double radius;
  int64_t count;
};

}  // namespace mezzo
