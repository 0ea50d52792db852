#pragma once

// The instructions of compute capability 9.0 by which four warps multiply tiles straight from shared memory.

#include "mezzo/framework/tensor/elements.cuh"

namespace mezzo {

inline constexpr int kGroupThreads = 4 * kWarpSize;

// An operand is rows of 64 halves. The eight 16-byte pieces of a row are shuffled by the row's number, so that a column
// of pieces spreads over all banks.
inline constexpr int kTileSide = 64;
inline constexpr int kRowBytes = 128;
inline constexpr int kTileBytes = kTileSide * kRowBytes;
inline constexpr int kSwizzleBytes = 8 * kRowBytes;

__device__ __forceinline__ int swizzled(int row, int piece) { return row * kRowBytes + (piece ^ (row & 7)) * 16; }

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts copying a piece; zeros unless `present`.
__device__ __forceinline__ void copy_piece(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// Waits for this thread's copies, and makes them visible to the Tensor Cores.
__device__ __forceinline__ void finish_copies() {
  asm volatile("cp.async.wait_all;\nfence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void sync_group() {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / kGroupThreads), "n"(kGroupThreads) : "memory");
}

// The shuffle follows the address, so an operand may start at any row.
__device__ __forceinline__ uint64_t describe_operand(uint32_t address) {
  constexpr uint64_t kStride = kSwizzleBytes / 16;
  return uint64_t{1} << 62 | kStride << 32 | kStride << 16 | (address & 0x3FFFF) >> 4;
}

// A thread's share of a 64x64 product: in each 8 columns, two neighbours in each of two rows.
using TileSums = float[32];

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Starts sums += a * b over 16 of the inner dimension. Rows of b are output columns or, if transposed, inner positions.
template <class T, bool kTransposed>
__device__ __forceinline__ void start_product(TileSums& sums, uint32_t a, uint32_t b) {
#define MEZZO_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define MEZZO_WGMMA(type)                                                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                                            \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26," \
               "%27,%28,%29,%30,%31}, %32, %33, 1, 1, 1, 0, %34;"                                                     \
               : MEZZO_FOUR(0), MEZZO_FOUR(4), MEZZO_FOUR(8), MEZZO_FOUR(12), MEZZO_FOUR(16), MEZZO_FOUR(20),         \
                 MEZZO_FOUR(24), MEZZO_FOUR(28)                                                                       \
               : "l"(describe_operand(a)), "l"(describe_operand(b)), "n"(int{kTransposed}))
  if constexpr (std::is_same_v<T, __half>) {
    MEZZO_WGMMA("f16");
  } else {
    MEZZO_WGMMA("bf16");
  }
#undef MEZZO_WGMMA
#undef MEZZO_FOUR
}

// Keeps the compiler from moving a use of the sums across this point.
template <int kCount>
__device__ __forceinline__ void pin(TileSums (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount * 32; ++i) asm volatile("" : "+f"(sums[i / 32][i % 32])::"memory");
}

__device__ __forceinline__ void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void finish_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

}  // namespace mezzo
