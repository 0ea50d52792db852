// What the CPU, the precompiled kernels and the generated ones share.

#pragma once

#ifdef __CUDACC_RTC__
// NVRTC has no standard library.
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using int64_t = long;
#else
#include <cmath>
#include <cstdint>
#endif

// Marks arithmetic that the CPU and CUDA kernels share, so that the two cannot drift apart.
#ifdef __CUDACC__
#define MEZZO_PORTABLE __host__ __device__ __forceinline__
#else
#define MEZZO_PORTABLE inline
#endif

namespace mezzo {

inline constexpr int kBlockThreads = 256;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// Unlike fmaxf(x, 0), this keeps NaN.
constexpr float rectify(float x) { return x <= 0 ? 0.0F : x; }

// 0 for a finite value, else NaN: a sum of these tells whether all were finite.
MEZZO_PORTABLE float taint(float value) { return value * 0; }
MEZZO_PORTABLE bool is_finite(float value) { return taint(value) == 0; }

// A kernel that sees an overflow raises a cell of device memory to its op's stamp. Stamps only rise, so a reader asks
// whether the cell lies within the stamps of the work that it cares about, and nobody has to clear it.
struct OverflowFlag {
  MEZZO_PORTABLE void raise_if(bool overflow) const {
    // An op that was put off runs behind later ones.
#ifdef __CUDA_ARCH__
    if (overflow) asm volatile("red.global.max.u64 [%0], %1;" ::"l"(__cvta_generic_to_global(cell)), "l"(stamp));
#else
    if (overflow && *cell < stamp) *cell = stamp;
#endif
  }

  uint64_t* cell;
  uint64_t stamp;
};

// Counter-based randomness: a draw depends on its key and counter alone, whichever thread or device makes it.
// The mixing function is SplitMix64's.
constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

// Division by a number known at launch, as a multiplication. Exact for dividends below 2^31.
class Divisor {
 public:
  constexpr explicit Divisor(int64_t divisor = 1) : divisor_(static_cast<int>(divisor)) {
    while ((int64_t{1} << (shift_ - 31)) < divisor) ++shift_;
    multiplier_ = static_cast<uint32_t>(((uint64_t{1} << shift_) + divisor - 1) / divisor);
  }
  constexpr int quotient(int value) const {
    return static_cast<int>((uint64_t{static_cast<uint32_t>(value)} * multiplier_) >> shift_);
  }
  // Returns the remainder and leaves the quotient in `value`.
  constexpr int split(int& value) const {
    const int whole = value;
    value = quotient(whole);
    return whole - value * divisor_;
  }

 private:
  int divisor_;
  int shift_ = 31;
  uint32_t multiplier_;
};

}  // namespace mezzo
