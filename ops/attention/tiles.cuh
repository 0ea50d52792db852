// What the attention kernels of compute capability 9.0 do with tiles of 64 rows of one head.

#pragma once

#include "mezzo/ops/attention/scores.cuh"
#include "mezzo/ops/matmul/sm90/tma.cuh"

namespace mezzo {

// Of [batch, heads, length, width]. A head takes one tile for each 64 columns, its chunks. TMA fills in zeros beyond
// it.
inline CUtensorMap heads_of(const Tensor& base, const Shape& shape, const Layout& layout) {
  const Shape& strides = layout.strides;
  return tiles_of(base.data<uint16_t>() + layout.offset, {shape[3], shape[2], shape[1], shape[0]},
                  {1, strides[2], strides[1], strides[0]});
}

struct TilePlace {
  int sample;
  int head;
  int row;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <int kChunks>
__device__ __forceinline__ void load_head_tiles(uint32_t to, const CUtensorMap& from, TilePlace place,
                                                Barrier barrier) {
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk)
    copy_tile(to + chunk * kTileBytes, from, {chunk * kTileSide, place.row, place.head, place.sample}, barrier);
}

using TileSums = Scores<kTileSide>;

#define MEZZO_8(how, i)                                                                                   \
  how(sums[i]), how(sums[i + 1]), how(sums[i + 2]), how(sums[i + 3]), how(sums[i + 4]), how(sums[i + 5]), \
      how(sums[i + 6]), how(sums[i + 7])
#define MEZZO_32(how) MEZZO_8(how, 0), MEZZO_8(how, 8), MEZZO_8(how, 16), MEZZO_8(how, 24)
#define MEZZO_32_PLACES                                                                                              \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%" \
  "30,%31}"
#define MEZZO_WGMMA(columns, rest, ...)                                                               \
  if constexpr (std::is_same_v<T, __half>) {                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 " rest __VA_ARGS__);   \
  } else {                                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 " rest __VA_ARGS__); \
  }

// Starts the GEMM of each row of one tile with each of the first 64 or 16 rows of another.
template <class T, int kChunks, int N>
__device__ __forceinline__ void start_dots(float (&sums)[N], uint32_t rows, uint32_t columns) {
#pragma unroll
  for (int k = 0; k < kChunks * kTileSide; k += 16) {
    const uint64_t a = SharedOperand<false>{rows + k / kTileSide * kTileBytes}.describe(k % kTileSide);
    const uint64_t b = SharedOperand<false>{columns + k / kTileSide * kTileBytes}.describe(k % kTileSide);
    if constexpr (N == 32) {
      if (k == 0) {
        MEZZO_WGMMA(64, MEZZO_32_PLACES ", %32, %33, 0, 1, 1, 0, 0;", : MEZZO_32("=f") : "l"(a), "l"(b))
      } else {
        MEZZO_WGMMA(64, MEZZO_32_PLACES ", %32, %33, 1, 1, 1, 0, 0;", : MEZZO_32("+f") : "l"(a), "l"(b))
      }
    } else if (k == 0) {
      MEZZO_WGMMA(16, "{%0,%1,%2,%3,%4,%5,%6,%7}, %8, %9, 0, 1, 1, 0, 0;", : MEZZO_8("=f", 0) : "l"(a), "l"(b))
    } else {
      MEZZO_WGMMA(16, "{%0,%1,%2,%3,%4,%5,%6,%7}, %8, %9, 1, 1, 1, 0, 0;", : MEZZO_8("+f", 0) : "l"(a), "l"(b))
    }
  }
}

// Starts adding a head's rows to the sums, by those weights.
template <class T, int kChunks, int kSquares>
__device__ __forceinline__ void start_weighted_sum(TileSums (&all)[kChunks], const uint4 (&weights)[kSquares],
                                                   uint32_t tiles) {
#pragma unroll
  for (int i = 0; i < kChunks * kSquares; ++i) {
    TileSums& sums = all[i / kSquares];
    const uint4& a = weights[i % kSquares];
    const uint64_t b = SharedOperand<true>{tiles + i / kSquares * kTileBytes}.describe(i % kSquares * 16);
    MEZZO_WGMMA(64, MEZZO_32_PLACES ", {%32,%33,%34,%35}, %36, 1, 1, 1, 1;", : MEZZO_32("+f") : "r"(a.x), "r"(a.y),
                "r"(a.z), "r"(a.w), "l"(b))
  }
}

#undef MEZZO_WGMMA
#undef MEZZO_32_PLACES
#undef MEZZO_32
#undef MEZZO_8

template <int kChunks>
__device__ __forceinline__ void pin(TileSums (&all)[kChunks]) {
#pragma unroll
  for (TileSums& sums : all) pin(sums);
}

// other() runs while the wgmmas do.
template <class Other, class Work, class... Sums>
__device__ __forceinline__ void multiply_beside(Other other, Work start, Sums&... sums) {
  wgmma_fence();
  start();
  wgmma_commit();
  other();
  wgmma_wait();
  (pin(sums), ...);
}

template <class Work, class... Sums>
__device__ __forceinline__ void multiply_now(Work start, Sums&... sums) {
  multiply_beside([] {}, start, sums...);
}

// Through a tile of shared memory that no GEMM reads any more.
template <class T>
__device__ __forceinline__ void store_head_tile(const CUtensorMap& to, TilePlace place, int chunk, const TileSums& sums,
                                                uint32_t tile) {
  uint4 rounded[kTileSide / 16];
  round_scores<T>(sums, rounded);
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int square = 0; square < kTileSide / 16; ++square)
    store_square<false>(tile + swizzled(thread_in_group() / kWarpSize * 16 + lane % 16, 2 * square + lane / 16),
                        rounded[square]);
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  sync_group();
  if (thread_in_group() != 0) return;
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], "
      "[%5];\ncp.async.bulk.commit_group;" ::"l"(&to),
      "r"(chunk * kTileSide), "r"(place.row), "r"(place.head), "r"(place.sample), "r"(tile)
      : "memory");
}

// Of the first rows of a tile that has been stored so. A warp takes 16 columns, and its lanes' rows lie in other banks.
template <class T>
__device__ __forceinline__ void sum_columns(uint32_t tile, int rows, int columns, float* sums) {
  const int lane = threadIdx.x % kWarpSize;
  const int pair = thread_in_group() / kWarpSize * 8 + lane % 8;
  Floats<2> total{};
#pragma unroll
  for (int i = 0; i < kTileSide / 4; ++i) {
    const int row = i / 2 * 8 + lane / 8 * 2 + i % 2;
    uint32_t word;
    asm volatile("ld.shared.b32 %0, [%1];"
                 : "=r"(word)
                 : "r"(tile + swizzled(row, pair / 4) + pair % 4 * 4)
                 : "memory");
    if (row >= rows) word = 0;
    const Floats<2> two = widen(reinterpret_cast<const Pack<T, 2>&>(word));
    total = {total[0] + two[0], total[1] + two[1]};
  }
#pragma unroll
  for (int step = 8; step < kWarpSize; step *= 2)
    total = {total[0] + __shfl_xor_sync(kFullWarp, total[0], step),
             total[1] + __shfl_xor_sync(kFullWarp, total[1], step)};
  if (lane < 8 && 2 * pair < columns) store_pack(sums + 2 * pair, total);
}

// Before the block ends.
__device__ __forceinline__ void finish_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

#endif

// A block keeps the rows of two tensors, while those of two others pass through a ring of stages.
template <int kChunks>
struct TileRing {
  static constexpr int kStages = kChunks == 1 ? 3 : 2;
  static constexpr int kHeadBytes = kChunks * kTileBytes;
  static constexpr int kNoteBytes = kTileSide * sizeof(float2);
  static constexpr int kNotesAt = 2 * (1 + kStages) * kHeadBytes;
  static constexpr int kBarriersAt = kNotesAt + kStages * kNoteBytes;
  static constexpr int kBytes = kSwizzleBytes + kBarriersAt + (kStages + 1) * 8;

  __device__ uint32_t own(int which) const { return start + which * kHeadBytes; }
  __device__ uint32_t passing(int stage, int which) const { return own(2 + 2 * stage + which); }
  __device__ uint32_t notes(int stage) const { return start + kNotesAt + stage * kNoteBytes; }
  __device__ Barrier filled(int stage) const { return {start + kBarriersAt + stage * 8}; }
  __device__ Barrier own_filled() const { return filled(kStages); }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // For each tile of rows from `begin` up to `end`, in each round: load(stage, row, round) fills a stage, and
  // use(stage, row, refill) works on it. That calls refill() once its first wgmmas have started, so that they hide the
  // barrier and the next load; or it skips the tile and returns false. prepare() may read global memory, while the
  // first loads are in flight.
  template <class LoadOwn, class Load, class Prepare, class Use>
  __device__ __forceinline__ void run(int begin, int end, int rounds, LoadOwn load_own, Load load, Prepare prepare,
                                      Use use) const {
    if (threadIdx.x <= kStages) filled(threadIdx.x).start(1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    const bool is_first_warp = own_warp() == 0;
    int next_row = begin;
    int next_round = begin < end ? 0 : rounds;
    const auto load_next = [&](int stage) {
      if (next_round == rounds) return;
      if (is_elected()) load(stage, next_row, next_round);
      if (next_row += kTileSide; next_row >= end) next_row = begin, ++next_round;
    };
    __syncthreads();
    await_inputs();
    if (is_first_warp) {
      if (is_elected()) load_own();
#pragma unroll 1
      for (int stage = 0; stage < kStages; ++stage) load_next(stage);
    }
    prepare();
    own_filled().await(0);
    int stage = 0;
    int parity = 0;
    int previous = -1;
    const auto refill = [&] {
      // Warpgroups may come here by different paths.
      asm volatile("bar.sync 7, %0;" ::"r"(blockDim.x) : "memory");
      if (is_first_warp && previous >= 0) load_next(previous);
    };
    for (int round = 0, row = begin; round < rounds && begin < end;) {
      filled(stage).await(parity);
      if (!use(stage, row, refill)) refill();
      previous = stage;
      if (++stage == kStages) stage = 0, parity ^= 1;
      if (row += kTileSide; row >= end) row = begin, ++round;
    }
    sync_group();  // its own tiles may now be overwritten
  }
#endif

  uint32_t start;
};

}  // namespace mezzo
