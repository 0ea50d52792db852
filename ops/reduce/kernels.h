#pragma once

#include <cmath>

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/tensor/any_elements.h"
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

// Running sums or maxima along the axis, in order. Each index is one element of the other axes.
struct ScanPass {
  enum class Kind : uint8_t { kSums, kSumsFromEnd, kTotal, kLargest };

  MEZZO_PORTABLE void at(int64_t i) const { x.is_floating() ? scan<float, float>(i) : scan<int64_t, uint64_t>(i); }

  template <class T, class Sum>
  MEZZO_PORTABLE void scan(int64_t i) const {
    T total = 0;
    for (int64_t place = 0; place < view.length; ++place) {
      const int64_t offset = view.offset_of(i, kind == Kind::kSumsFromEnd ? view.length - 1 - place : place);
      const T value = x.get<T>(offset);
      total = kind != Kind::kLargest        ? static_cast<T>(static_cast<Sum>(total) + static_cast<Sum>(value))
              : place == 0 || value > total ? value
                                            : total;
      if (kind < Kind::kTotal) out.set(offset, total);
    }
    if (kind >= Kind::kTotal) out.set(i, total);
  }

  Kind kind;
  AxisView view;
  AnyElements x;
  AnyElements out;
  int64_t size;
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
