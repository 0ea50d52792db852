// The frame of a GEMM with elementwise work on the way out. One warp loads, and two warpgroups take tiles in turn
// (ping-pong), so that each one's elementwise work runs beside the other's wgmmas.

#pragma once

#include "mezzo/ops/elementwise/epilogue.cuh"
#include "mezzo/ops/matmul/sm90/tma.cuh"
#include "mezzo/ops/matmul/task.h"

namespace mezzo::tile_pipeline {

inline constexpr int kSide = 2 * kTileSide;
inline constexpr int kStages = 5;
inline constexpr int kStageBytes = 4 * kTileBytes;
// A warp passes its 32 rows of a tile through shared memory, to hold them as packs.
inline constexpr int kWarpRows = 32;
inline constexpr int kWarpBytes = kWarpRows * kSide * 2;
inline constexpr int kBarriersAt = kStages * kStageBytes + 8 * kWarpBytes;
inline constexpr int kSharedBytes = kSwizzleBytes + kBarriersAt + 2 * kStages * 8;
inline constexpr int kThreads = 3 * kGroupThreads;

// The terms of a sum of GEMMs take their steps one after another.
struct Operands {
  CUtensorMap a[kMostGemmTerms];
  CUtensorMap b[kMostGemmTerms];
  int steps_of_term[kMostGemmTerms];
  int terms;
  int rows;
  int columns;
  int steps;  // along the inner dimensions of all
  int blocks_together;
  // Two GEMMs of one a, with b[0] and b[1]: each has half of every tile, at half of its column.
  bool side_by_side;
};

inline bool fits(const Gemm& problem) {
  constexpr int64_t kLimit = 1 << 30;
  return has_warpgroups() && problem.rows >= kSide &&
         std::max({problem.rows, problem.columns, problem.flops() > 0x1p48 ? kLimit : problem.inner}) < kLimit;
}

// Of 16-bit elements. With `in_pairs`, two blocks share each load of b.
inline Operands operands_of(Gemm gemm, const std::vector<GemmTerm>& terms, bool in_pairs) {
  Operands all{.rows = static_cast<int>(gemm.rows),
               .columns = static_cast<int>(gemm.columns),
               .blocks_together = in_pairs ? 2 : 1};
  for (const auto& [a, b, inner] : terms) {
    gemm.inner = inner;
    all.a[all.terms] = tiles_of(a.data(), {inner, gemm.rows}, {1, inner}, kSide);
    all.b[all.terms] =
        tiles_of(b.data(), {gemm.stride_of_b(), gemm.transpose_b ? gemm.columns : inner}, {1, gemm.stride_of_b()});
    all.steps += all.steps_of_term[all.terms++] = static_cast<int>(ceil_div(inner, kTileSide));
  }
  return all;
}

// Those of two GEMMs with the same a.
inline Operands side_by_side(Operands first, const Operands& second) {
  first.b[1] = second.b[0];
  first.columns = 2 * static_cast<int>(round_up(first.columns, kTileSide));
  first.side_by_side = true;
  return first;
}

// Room for each warp's sums of the columns of each of its tiles.
inline Tensor room_for_sums(const Operands& operands, Device device) {
  const int64_t rows = round_up(operands.rows, kSide * operands.blocks_together);
  return Tensor::empty({rows / kWarpRows, 1, operands.columns}, DType::kFloat32, device);
}

template <class Problem>
void launch_on_tiles(void (*kernel)(Problem), const Problem& problem) {
  const auto together = static_cast<unsigned>(problem.blocks_together);
  const int64_t all = ceil_div(problem.rows, kSide * together) * ceil_div(problem.columns, kSide);
  const auto clusters = static_cast<unsigned>(std::min<int64_t>(all, cuda_context().sm_count / together));
  allow_shared_memory(kernel, kSharedBytes);
  launch(kernel, {clusters * together, kThreads, kSharedBytes, together}, problem);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The tiles of this block, and the ring of stages that their operands pass through.
struct Pipeline {
  __device__ Pipeline(uint32_t shared, int rows, int columns, int blocks_together)
      : start(shared), together(blocks_together), rank(blockIdx.x % together), across((columns + kSide - 1) / kSide) {
    const int all = across * ((rows + kSide * together - 1) / (kSide * together));
    const int clusters = gridDim.x / together;
    tiles = (all - static_cast<int>(blockIdx.x) / together + clusters - 1) / clusters;
  }

  __device__ int2 corner_of(int tile) const {
    const int index = blockIdx.x / together + tile * (gridDim.x / together);
    return {index % across * kSide, (index / across * together + rank) * kSide};
  }
  __device__ uint32_t stage(int index) const { return start + index * kStageBytes; }
  __device__ Barrier filled(int index) const { return {start + kBarriersAt + index * 8}; }
  __device__ Barrier emptied(int index) const { return filled(kStages + index); }
  __device__ uint32_t room_of_group(int group) const { return stage(kStages) + group * 4 * kWarpBytes; }

  uint32_t start;
  int together;
  int rank;
  int across;
  int tiles;
};

template <bool kAlongColumns>
__device__ void load_tiles(const Operands& problem, const Pipeline& pipeline) {
  for (int tile = 0, index = 0, parity = 1; tile < pipeline.tiles; ++tile) {
    const int2 corner = pipeline.corner_of(tile);
    for (int term = 0; term < problem.terms; ++term) {
      for (int depth = 0; depth < problem.steps_of_term[term] * kTileSide; depth += kTileSide) {
        pipeline.emptied(index).await(parity);
        const Barrier filled = pipeline.filled(index);
        filled.arrive_and_announce(kStageBytes);
        copy_tile(pipeline.stage(index), problem.a[term], corner.y, depth, filled);
        for (int half = pipeline.rank; half < 2; half += pipeline.together) {
          const int column = problem.side_by_side ? corner.x / 2 : corner.x + half * kTileSide;
          copy_tile(pipeline.stage(index) + (2 + half) * kTileBytes, problem.b[problem.side_by_side ? half : term],
                    kAlongColumns ? depth : column, kAlongColumns ? column : depth, filled, pipeline.together == 2);
        }
        if (++index == kStages) index = 0, parity ^= 1;
      }
    }
  }
}

// start(a, b, adds) starts the wgmmas of one stage.
template <class Start>
__device__ __forceinline__ void multiply_tile(const Operands& problem, const Pipeline& pipeline, int tile, int group,
                                              Accumulator& upper, Accumulator& lower, Start start) {
  const int lane = threadIdx.x % kWarpSize;
  const auto release = [&](int index) {
    if (lane < pipeline.together) pipeline.emptied(index).arrive_in(lane);
  };
  // The first GEMM ignores them, but the compiler would keep their registers from one tile to the next.
#pragma unroll
  for (int i = 0; i < kWgmmaColumns / 2; ++i) upper[i] = lower[i] = 0;
  if (tile > 0) await_turn(group);
  int index = tile * problem.steps % kStages;
  int parity = tile * problem.steps / kStages & 1;
  int previous = 0;
  for (int step = 0; step < problem.steps; ++step) {
    pipeline.filled(index).await(parity);
    const uint32_t stage = pipeline.stage(index);
    wgmma_fence();
    start(stage, stage + 2 * kTileBytes, step > 0);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) release(previous);
    previous = index;
    if (++index == kStages) index = 0, parity ^= 1;
  }
  if (tile + 1 < pipeline.tiles) give_turn(1 - group);
  wgmma_wait();
  pin(upper);
  pin(lower);
  release(previous);
}

// Rounds the warp's 16 rows into shared memory, two pieces at a time. place_of(piece) is this lane's address for
// store_square(), and biases_of(piece) the word with its two biases.
template <class T, bool kAddsBias, class Biases, class Place>
__device__ __forceinline__ void stage_sums(const Accumulator& sums, float factor, Biases biases_of, Place place_of) {
#pragma unroll
  for (int square = 0; square < kSide / 16; ++square) {
    Eight values;
    const uint32_t biases[] = {kAddsBias ? biases_of(2 * square) : 0, kAddsBias ? biases_of(2 * square + 1) : 0};
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      values[i] = sums[square * kPackSize + i] * factor;
      if constexpr (kAddsBias) values[i] += widen(reinterpret_cast<const Pack<T, 2>&>(biases[i / 4]))[i % 2];
    }
    const Pack<T, kPackSize> rounded = narrow<T>(values);
    store_square<false>(place_of(2 * square), reinterpret_cast<const uint4&>(rounded));
  }
}

// A whole kernel, in which each group calls take_tiles(pipeline, group). With kAlongColumns, b's rows run
// along the GEMM's columns.
template <bool kAlongColumns, class Work>
__device__ __forceinline__ void run_pipeline(const Operands& problem, Work take_tiles) {
  const Pipeline pipeline(start_of_tiles(), problem.rows, problem.columns, problem.blocks_together);
  if (threadIdx.x < kStages) {
    pipeline.filled(threadIdx.x).start(1);
    pipeline.emptied(threadIdx.x).start(4 * pipeline.together);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  sync_cluster();
  await_inputs();
  // No block may end while its partner can still write to it.
  if (const int group = own_group(); group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (thread_in_group() == 0) load_tiles<kAlongColumns>(problem, pipeline);
    __syncwarp();
    sync_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    take_tiles(pipeline, group);
    sync_cluster();
  }
}

#endif

}  // namespace mezzo::tile_pipeline
