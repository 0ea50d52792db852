#pragma once

#include <cstdint>

// Marks arithmetic that the CPU and CUDA kernels share, so that the two cannot drift apart.
#ifdef __CUDACC__
#define MEZZO_PORTABLE __host__ __device__ __forceinline__
#else
#define MEZZO_PORTABLE inline
#endif

namespace mezzo {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// Unlike fmaxf(x, 0), this keeps NaN.
constexpr float rectify(float x) { return x <= 0 ? 0.0F : x; }

// Counter-based randomness: a draw depends on its key and counter alone, whichever thread or device makes it.
// The mixing function is SplitMix64's.
constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

}  // namespace mezzo
