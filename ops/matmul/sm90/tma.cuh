#pragma once

// TMA, which copies tiles into shared memory on compute capability 9.0, and the mbarriers that it reports to.

#include <cuda.h>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/ops/matmul/sm90/wgmma.cuh"

namespace mezzo {

template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
             "looking up a function of the driver");
  return reinterpret_cast<Function*>(function);
}

// Halves of those sizes and strides, the innermost axis first, to be moved in tiles of `tile_planes` by `tile_rows` by
// `tile_side`, which is kTileSide or half of it. Beyond its edges it reads zeros, and nothing is written.
inline CUtensorMap tiles_of(void* address, const Shape& sizes, const Shape& strides, unsigned tile_rows = kTileSide,
                            unsigned tile_planes = 1, unsigned tile_side = kTileSide) {
  if (cuda_context().is_planned) return {};
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const std::vector<cuuint64_t> lengths(sizes.begin(), sizes.end());
  std::vector<cuuint64_t> bytes;
  for (size_t axis = 1; axis < strides.size(); ++axis) bytes.push_back(2 * strides[axis]);
  const cuuint32_t tile[] = {tile_side, tile_rows, tile_planes, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const auto swizzle = tile_side == kTileSide ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, lengths.size(), address, lengths.data(),
                                 bytes.data(), tile, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require<MachineError>(status == CUDA_SUCCESS, "the driver cannot tile sizes {} with strides {}", sizes, strides);
  return map;
}

// The start of a kernel's dynamic shared memory, aligned for tiles. The shuffle keeps the compiler from working it out
// anew at each use.
__device__ __forceinline__ uint32_t start_of_tiles() {
  extern __shared__ std::byte unaligned[];
  return __shfl_sync(kFullWarp, (shared_address(unaligned) + kSwizzleBytes - 1) / kSwizzleBytes * kSwizzleBytes, 0);
}

__device__ __forceinline__ uint4 load_shared(uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

// An mbarrier. A phase ends when all have arrived, and all the bytes that were announced are there.
struct Barrier {
  __device__ __forceinline__ void start(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ __forceinline__ void arrive_and_announce(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // At the same barrier in that block of the cluster.
  __device__ __forceinline__ void arrive_in(int block) const {
    asm volatile(
        "{.reg .b32 there;\nmapa.shared::cluster.u32 there, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(address),
        "r"(block)
        : "memory");
  }
  // For the end of the latest phase of that parity.
  __device__ __forceinline__ void await(int parity) const {
    for (int done = 0; done == 0;) {
      asm volatile(
          "{.reg .pred ended;\nmbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2;\nselp.b32 %0, 1, 0, ended;}"
          : "=r"(done)
          : "r"(address), "r"(parity)
          : "memory");
    }
  }

  uint32_t address;
};

// For one lane of a whole warp. The compiler then knows that a single thread starts a copy.
__device__ __forceinline__ bool is_elected() {
  int elected;
  asm volatile("{.reg .pred is;\nelect.sync _|is, 0xFFFFFFFF;\nselp.b32 %0, 1, 0, is;}" : "=r"(elected));
  return elected != 0;
}

// With `to_both`, it goes to that place and barrier in both blocks of a pair.
__device__ __forceinline__ void copy_tile(uint32_t to, const CUtensorMap& from, int row, int column, Barrier barrier,
                                          bool to_both = false) {
#define MEZZO_COPY "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
  if (to_both) {
    asm volatile(MEZZO_COPY ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to), "l"(&from), "r"(column),
                 "r"(row), "r"(barrier.address), "h"(uint16_t{3})
                 : "memory");
  } else {
    asm volatile(MEZZO_COPY " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&from), "r"(column), "r"(row),
                 "r"(barrier.address)
                 : "memory");
  }
#undef MEZZO_COPY
}

// Starts bringing it into L2.
__device__ __forceinline__ void prefetch_tile(const CUtensorMap& from, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&from), "r"(column), "r"(row)
               : "memory");
}

// Of a tensor with four axes, the innermost first.
__device__ __forceinline__ void copy_tile(uint32_t to, const CUtensorMap& from, int4 corner, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(to),
      "l"(&from), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier.address)
      : "memory");
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

}  // namespace mezzo
