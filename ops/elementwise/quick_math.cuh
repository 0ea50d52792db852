#pragma once

#include <numbers>

namespace mezzo {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// One instruction each, off by a unit or two in the last place. Subnormal numbers become 0.
__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float quick_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace mezzo
