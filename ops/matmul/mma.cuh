// A warp's Tensor Core instructions from compute capability 8.0: mma.sync and ldmatrix.

#pragma once

#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/matmul/cp_async.cuh"

namespace mezzo {

// mma's two coordinates of a lane.
__device__ __forceinline__ int lane_row() { return static_cast<int>(threadIdx.x % kWarpSize / 4); }
__device__ __forceinline__ int lane_column() { return static_cast<int>(threadIdx.x % 4); }

// sums += a * b for a 16x16 by 16x8 tile, in FP32.
template <class T>
__device__ __forceinline__ void multiply_add([[maybe_unused]] float (&sums)[4], [[maybe_unused]] uint4 a,
                                             [[maybe_unused]] uint2 b) {
#if __CUDA_ARCH__ >= 800
#define MEZZO_MMA(type)                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, __half>) {
    MEZZO_MMA("f16");
  } else {
    MEZZO_MMA("bf16");
  }
#undef MEZZO_MMA
#endif
}

// 16 rows by 16 columns of halves: four squares of 8, of which each lane addresses one row.
template <bool kTransposed>
__device__ __forceinline__ uint4 load_squares([[maybe_unused]] const uint4* row) {
  uint4 words{};
#if __CUDA_ARCH__ >= 800
#define MEZZO_LDMATRIX(order)                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)             \
               : "r"(shared_address(row))                                               \
               : "memory")
  if constexpr (kTransposed) {
    MEZZO_LDMATRIX(".trans");
  } else {
    MEZZO_LDMATRIX("");
  }
#undef MEZZO_LDMATRIX
#endif
  return words;
}

}  // namespace mezzo
