#pragma once

#include <array>

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Where a tensor's values lie against FP16's range.
struct Histogram {
  static constexpr int kLowestExponent = -48;
  static constexpr int kHighestExponent = 23;

  // Finite values other than 0, by floor(log2 |x|). The first and last bins also take all beyond them.
  std::array<int64_t, kHighestExponent - kLowestExponent + 1> exponents{};
  int64_t zeros = 0;
  int64_t nans = 0;
  int64_t infinities = 0;
  // What rounding to FP16 would make of the finite ones.
  int64_t flushed = 0;
  int64_t subnormal = 0;
  int64_t overflowing = 0;
  int64_t count = 0;
  float largest = 0;  // finite magnitude

  void include(const Histogram& other);
  bool all_finite() const { return nans + infinities == 0; }
  // Of the values that are not 0.
  double share(int64_t part) const {
    return part == 0 ? 0 : static_cast<double>(part) / static_cast<double>(count - zeros);
  }
  // How many doublings the largest value is short of FP16's limit.
  double headroom_bits() const;
};

inline constexpr float kLargestFp16 = 65504;

// Waits for the device.
Histogram histogram_of(const Tensor& tensor);

}  // namespace mezzo
