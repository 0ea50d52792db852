#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "mezzo/framework/runtime/context_cuda.h"
#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

inline constexpr int kBlockThreads = 256;
inline constexpr int kWarpSize = 32;
inline constexpr unsigned kFullWarp = 0xFFFFFFFFU;

struct Grid {
  dim3 blocks;
  dim3 threads = kBlockThreads;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  // of blocks, from compute capability 9.0
};

// A thread for each item, as far as a grid goes; for_each_index covers the rest.
inline Grid grid_for(int64_t items) {
  return {static_cast<unsigned>(std::clamp<int64_t>(ceil_div(items, kBlockThreads), 1, 1 << 30))};
}

// From compute capability 9.0 a kernel is launched while the one before it still runs, which hides the launch.
// So every kernel must call await_inputs() before it touches global memory, except to read, past L1, what was written
// before an earlier launch().
template <class... Params, class... Args>
void launch(void (*kernel)(Params...), const Grid& grid, const Args&... args) {
  CudaContext& context = cuda_context();
  if (context.stream == context.main) ++context.launches;
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  // Code compiled for an older GPU has no wait in it, even when a newer one runs it.
  constexpr int kCompiledFor[] = {__CUDA_ARCH_LIST__};
  const bool can_wait = context.capability >= 90 && std::ranges::max(kCompiledFor) >= 900;
  const cudaLaunchConfig_t config{grid.blocks,    grid.threads, grid.shared_bytes,
                                  context.stream, attributes,   grid.cluster > 1 ? 2U : can_wait};
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...), "launching a kernel");
}

__device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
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

// Division by a number known at launch, as a multiplication. Exact for dividends below 2^31.
class Divisor {
 public:
  explicit Divisor(int64_t divisor = 1) : divisor_(static_cast<int>(divisor)) {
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
