#pragma once

// wgmma: on compute capability 9.0, a warpgroup of four warps multiplies tiles straight from shared memory.

#include "mezzo/framework/runtime/util/text.h"
#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/matmul/cp_async.cuh"

namespace mezzo {

inline constexpr int kGroupThreads = 4 * kWarpSize;

// An operand is rows of 64 halves. The eight 16-byte pieces of a row are shuffled by the row's number, so that a column
// of pieces spreads over all banks.
inline constexpr int kTileSide = 64;
inline constexpr int kRowBytes = 128;
inline constexpr int kTileBytes = kTileSide * kRowBytes;
inline constexpr int kSwizzleBytes = 8 * kRowBytes;

inline bool has_warpgroups() {
  // They are in the machine code alone, which this variable makes the driver pass over.
  static const bool from_ptx = environment_variable("CUDA_FORCE_PTX_JIT") == "1";
  return !from_ptx && cuda_context().capability == 90 &&
         std::ranges::count(std::initializer_list<int>{__CUDA_ARCH_LIST__}, 900) > 0;
}

// The compiler keeps descriptors in uniform registers only if it can see that a warp agrees on them.
__device__ __forceinline__ int own_group() { return __shfl_sync(kFullWarp, threadIdx.x / kGroupThreads, 0); }
__device__ __forceinline__ int own_warp() { return __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0); }
__device__ __forceinline__ int thread_in_group() { return threadIdx.x % kGroupThreads; }

__device__ __forceinline__ int swizzled(int row, int piece) { return row * kRowBytes + (piece ^ (row & 7)) * 16; }

// As copy_piece(), for half a piece, through L1.
__device__ __forceinline__ void copy_half_piece(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(present ? 8 : 0) : "memory");
}

// Waits for this thread's copies, and makes them visible to the Tensor Cores.
__device__ __forceinline__ void finish_copies() {
  asm volatile("cp.async.wait_all;\nfence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void sync_group() {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / kGroupThreads), "n"(kGroupThreads) : "memory");
}

// Ping-pong scheduling: named barriers let one warpgroup issue wgmmas while another runs its epilogue.
__device__ __forceinline__ void await_turn(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(8 + group), "n"(2 * kGroupThreads) : "memory");
}
__device__ __forceinline__ void give_turn(int group) {
  asm volatile("bar.arrive %0, %1;" ::"r"(8 + group), "n"(2 * kGroupThreads) : "memory");
}

// A tile in shared memory whose rows run along the inner dimension or, if kAlongOutput, along the GEMM's side.
template <bool kAlongOutput>
struct SharedOperand {
  // Of the 16 inner positions from `k`. The shuffle follows the address, so an operand may start at any row.
  __device__ __forceinline__ uint64_t describe(int k) const {
    // Its 14 bits have no room for the block's place in a cluster.
    const uint32_t start = (address / 16 & 0x3FFF) | kTileBytes / 16 << 16;
    return uint64_t{1} << 62 | uint64_t{stride / 16} << 32 | (start + k * (kAlongOutput ? kRowBytes : 2) / 16);
  }

  uint32_t address;
  uint32_t stride = kSwizzleBytes;  // from 8 rows to the next
};

// For FP8, the type of a; b is E4M3. Two bytes count as one position, and rows run along the inner dimension.
struct E4m3;
struct E5m2;

// A thread's accumulators of a 64x128 tile: in each 8 columns, two neighbours in each of two rows. A narrower GEMM
// would be held up by shared memory.
inline constexpr int kWgmmaColumns = 128;
using Accumulator = float[64];

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

#define MEZZO_4(sums, i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define MEZZO_16(sums, i) MEZZO_4(sums, i), MEZZO_4(sums, i + 4), MEZZO_4(sums, i + 8), MEZZO_4(sums, i + 12)
#define MEZZO_64(sums) MEZZO_16(sums, 0), MEZZO_16(sums, 16), MEZZO_16(sums, 32), MEZZO_16(sums, 48)
#define MEZZO_TEN(d) ",%" #d "0,%" #d "1,%" #d "2,%" #d "3,%" #d "4,%" #d "5,%" #d "6,%" #d "7,%" #d "8,%" #d "9"
#define MEZZO_FIRST_60 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" MEZZO_TEN(1) MEZZO_TEN(2) MEZZO_TEN(3) MEZZO_TEN(4) MEZZO_TEN(5)
// `flag` and `transposes` name the last three operands.
#define MEZZO_WGMMA_OF(columns, types, operands, flag, transposes, ...)                                             \
  asm volatile("{.reg .pred adds;\nsetp.ne.b32 adds, " flag ", 0;\nwgmma.mma_async.sync.aligned.m64n" columns types \
               " " operands ", adds, 1, 1" transposes ";}"                                                          \
               : __VA_ARGS__                                                                                        \
               : "l"(a.describe(k)), "l"(b.describe(k)), "n"(int{kAlongRows}), "n"(int{kAlongColumns}),             \
                 "r"(int{adds || k > 0}))
#define MEZZO_WGMMAS(columns, operands, flag, transposes, ...)                               \
  _Pragma("unroll") for (int k = 0; k < kInner; k += 16) {                                   \
    if constexpr (std::is_same_v<T, E4m3>) {                                                 \
      MEZZO_WGMMA_OF(columns, "k32.f32.e4m3.e4m3", operands, flag, "", __VA_ARGS__);         \
    } else if constexpr (std::is_same_v<T, E5m2>) {                                          \
      MEZZO_WGMMA_OF(columns, "k32.f32.e5m2.e4m3", operands, flag, "", __VA_ARGS__);         \
    } else if constexpr (std::is_same_v<T, __half>) {                                        \
      MEZZO_WGMMA_OF(columns, "k16.f32.f16.f16", operands, flag, transposes, __VA_ARGS__);   \
    } else {                                                                                 \
      MEZZO_WGMMA_OF(columns, "k16.f32.bf16.bf16", operands, flag, transposes, __VA_ARGS__); \
    }                                                                                        \
  }

// Starts sums += a * b over the first kInner inner positions of a tile, in FP32. Without `adds`, the sums start anew.
template <class T, int kInner = kTileSide, bool kAlongRows, bool kAlongColumns>
__device__ __forceinline__ void issue_wgmma(Accumulator& sums, SharedOperand<kAlongRows> a,
                                            SharedOperand<kAlongColumns> b, bool adds = true) {
  MEZZO_WGMMAS("128", "{" MEZZO_FIRST_60 ",%60,%61,%62,%63}, %64, %65", "%68", ", %66, %67", MEZZO_64(sums))
}

// The same for 256 columns.
template <class T, int kInner, bool kAlongRows, bool kAlongColumns>
__device__ __forceinline__ void issue_wgmma(Accumulator& left, Accumulator& right, SharedOperand<kAlongRows> a,
                                            SharedOperand<kAlongColumns> b, bool adds) {
  MEZZO_WGMMAS("256",
               "{" MEZZO_FIRST_60 MEZZO_TEN(6) MEZZO_TEN(7) MEZZO_TEN(8) MEZZO_TEN(9) MEZZO_TEN(10)
                   MEZZO_TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129",
               "%132", ", %130, %131", MEZZO_64(left), MEZZO_64(right))
}

#undef MEZZO_WGMMAS
#undef MEZZO_WGMMA_OF
#undef MEZZO_FIRST_60
#undef MEZZO_TEN
#undef MEZZO_64
#undef MEZZO_16
#undef MEZZO_4

// Keeps the compiler from moving a use of the sums across this point.
template <int N>
__device__ __forceinline__ void pin(float (&sums)[N]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// Stores a warp's 16x16 part of a GEMM. Each lane gives the address of 8 elements: lanes 8 to 15 and 24 to 31 for
// the lower rows, and lanes from 16 for the right columns.
template <bool kTranspose>
__device__ __forceinline__ void store_square(uint32_t to, uint4 words) {
  if constexpr (kTranspose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(words.x),
                 "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(words.x), "r"(words.y),
                 "r"(words.z), "r"(words.w)
                 : "memory");
  }
}

__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// All but the latest kLeft groups of them.
template <int kLeft = 0>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeft) : "memory");
}

}  // namespace mezzo
