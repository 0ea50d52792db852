#pragma once

#include <cmath>

#include "mezzo/framework/numerics/histogram.h"
#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

// The counters behind a Histogram: the bins of exponents, and then these.
enum Counter : uint8_t {
  kZeros = Histogram::kHighestExponent - Histogram::kLowestExponent + 1,
  kNans,
  kInfinities,
  kFlushed,
  kSubnormal,
  kOverflowing,
  kLargestBits,  // a maximum, not a count
  kCounters,
};

// Calls count(counter) for each that the value belongs to, and returns its magnitude if that is finite, else 0.
template <class Count>
MEZZO_PORTABLE float classify(float value, Count count) {
  const float size = fabsf(value);
  if (size == 0 || !std::isfinite(size)) {
    count(size == 0 ? kZeros : size != size ? kNans : kInfinities);
    return 0;
  }
  const int exponent = ilogbf(size);
  count(exponent < Histogram::kLowestExponent    ? 0
        : exponent > Histogram::kHighestExponent ? kZeros - 1
                                                 : exponent - Histogram::kLowestExponent);
  // Each limit is a midpoint between two FP16 numbers, where a tie goes to the even one.
  if (size < 0x1p-14F - 0x1p-25F) count(size <= 0x1p-25F ? kFlushed : kSubnormal);
  if (size >= 65520) count(kOverflowing);
  return size;
}

// Adds to kCounters 64-bit counters on the tensor's device.
void tally(Cpu, const Tensor& tensor, const Tensor& counters);
void tally(Cuda, const Tensor& tensor, const Tensor& counters);

}  // namespace mezzo
