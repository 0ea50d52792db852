#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "mezzo/framework/runtime/device/block.cuh"
#include "mezzo/framework/runtime/device/context_cuda.h"

namespace mezzo {

// A thread for each item, as far as a grid goes; for_each_index covers the rest.
inline Grid grid_for(int64_t items) {
  return {static_cast<unsigned>(std::clamp<int64_t>(ceil_div(items, kBlockThreads), 1, 1 << 30))};
}

// Code compiled for an older GPU lacks mma.sync, even when a newer one runs it.
inline bool has_mma() { return cuda_context().capability >= 80 && std::ranges::max({__CUDA_ARCH_LIST__}) >= 800; }

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), const Grid& grid, const Args&... args) {
  // Code compiled for an older GPU has no wait in it, even when a newer one runs it.
  constexpr int kCompiledFor[] = {__CUDA_ARCH_LIST__};
  [&](Params... params) {
    void* addresses[] = {&params...};
    launch_kernel(reinterpret_cast<const void*>(kernel), grid, addresses, std::ranges::max(kCompiledFor) >= 900);
  }(args...);
}

template <class Work>
__device__ __forceinline__ void for_each_index(int64_t count, Work work) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) work(i);
}

struct Plus {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Combines a value from each thread of a one-dimensional block, in a fixed order. Every thread gets the result.
template <class T, class Combine = Plus>
__device__ T block_reduce(T value, Combine combine = {}) {
  __shared__ T of_warp[kWarpSize];
  for (int step = kWarpSize / 2; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(kFullWarp, value, step));
  __syncthreads();
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

}  // namespace mezzo
