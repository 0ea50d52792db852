#pragma once

#include <cmath>

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

struct AxisView {
  // Of a place along the axis, for one element of the result.
  constexpr int64_t offset_of(int64_t result, int64_t place) const {
    return (result / width * length + place) * width + result % width;
  }

  int64_t groups;
  int64_t length;
  int64_t width;
};

struct Candidate {
  MEZZO_PORTABLE bool beats(const Candidate& other) const {
    const bool is_nan = std::isnan(value);
    if (is_nan != std::isnan(other.value)) return is_nan;
    return is_nan || value == other.value ? place < other.place : value > other.value;
  }

  float value;
  int32_t place;
};

struct Maxima {
  AxisView view;
  Tensor values;
  Tensor places;
};
void find_maxima(Cpu, const Tensor& x, const Maxima& maxima);
void find_maxima(Cuda, const Tensor& x, const Maxima& maxima);

// The way back: `out`, which holds zeros, gets the values at their places.
void place_at_maxima(Cpu, const Maxima& maxima, const Tensor& out);
void place_at_maxima(Cuda, const Maxima& maxima, const Tensor& out);

}  // namespace mezzo
