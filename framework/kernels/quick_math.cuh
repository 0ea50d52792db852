#pragma once

namespace mezzo {

inline constexpr float kLog2E = 1.44269504089F;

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
