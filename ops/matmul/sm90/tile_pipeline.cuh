// The frame of a GEMM with elementwise work on the way out. One warp loads, and two warpgroups multiply. They take
// tiles in turn (ping-pong), so that each one's epilogue runs beside the other's wgmmas. Or they take two neighbouring
// tiles together (cooperative), and the three warps beside the loading one run the epilogues. That moves a fifth fewer
// bytes through shared memory, which saves power.

#pragma once

#include "mezzo/ops/elementwise/epilogue.cuh"
#include "mezzo/ops/matmul/sm90/tile_operands.cuh"

namespace mezzo::tile_pipeline {

// Shared memory holds the stages, then two rooms for finished tiles, and then the barriers.
inline constexpr int kMostStages = 5;
inline constexpr int kWarpBytes = kWarpRows * kSide * 2;
inline constexpr int kRoomBytes = 4 * kWarpBytes;
inline constexpr int kBarriersAt = kMostStages * 4 * kTileBytes + 2 * kRoomBytes;
inline constexpr int kSharedBytes = kSwizzleBytes + kBarriersAt + (2 * kMostStages + 4) * 8;
inline constexpr int kThreads = 3 * kGroupThreads;

template <class Problem>
void launch_on_tiles(void (*kernel)(Problem), const Problem& problem, bool is_cooperative = false) {
  const auto together = static_cast<unsigned>(problem.blocks_together);
  const int64_t all =
      ceil_div(problem.rows, kSide * together) * ceil_div(problem.columns, is_cooperative ? 2 * kSide : kSide);
  const auto clusters = static_cast<unsigned>(std::min<int64_t>(all, cuda_context().sm_count / together));
  allow_shared_memory(kernel, kSharedBytes);
  launch(kernel, {clusters * together, kThreads, kSharedBytes, together}, problem);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The tiles of this block, and the ring of stages that their operands pass through. Here a cooperative block's two
// neighbours count as one tile.
template <bool kCooperative>
struct Pipeline {
  static constexpr int kColumns = kCooperative ? 2 * kSide : kSide;
  static constexpr int kStageBytes = (kSide + kColumns) * kRowBytes;
  static constexpr int kStages = kCooperative ? 3 : kMostStages;

  __device__ Pipeline(uint32_t shared, const Operands& problem)
      : start(shared),
        together(kCooperative ? 2 : problem.blocks_together),
        rank(blockIdx.x % together),
        band(problem.band),
        across((problem.columns + kColumns - 1) / kColumns),
        down((problem.rows + kSide * together - 1) / (kSide * together)) {
    const int clusters = gridDim.x / together;
    tiles = (across * down - static_cast<int>(blockIdx.x) / together + clusters - 1) / clusters;
  }

  __device__ int2 corner_of(int tile) const {
    const int index = blockIdx.x / together + tile * (gridDim.x / together);
    const int top = index / (across * band) * band;
    const int height = min(band, down - top);
    const int within = index - top * across;
    return {within / height * kColumns, ((top + within % height) * together + rank) * kSide};
  }
  __device__ uint32_t stage(int index) const { return start + index * kStageBytes; }
  __device__ uint32_t room(int index) const { return start + kBarriersAt - (index + 1) * kRoomBytes; }
  __device__ Barrier filled(int index) const { return {start + kBarriersAt + index * 8}; }
  __device__ Barrier emptied(int index) const { return filled(kMostStages + index); }
  __device__ Barrier room_filled(int index) const { return filled(2 * kMostStages + index); }
  __device__ Barrier room_emptied(int index) const { return room_filled(2 + index); }

  uint32_t start;
  int together;
  int rank;
  int band;
  int across;
  int down;
  int tiles;
};

// That strip of 64 columns of a tile of b, through the steps of a term.
struct StripOfB {
  __device__ __forceinline__ StripOfB(const Operands& problem, int left, int term, int strip)
      : map(problem.side_by_side && term == 0 && strip % 2 == 1 ? &problem.right_b : &problem.b[term]),
        column(problem.side_by_side ? left / 2 + strip / 2 * kTileSide : left + strip * kTileSide) {
    if (problem.side_by_side && term > 0 && problem.is_right[term] != (strip % 2 == 1)) column = -kTileSide;
  }

  const CUtensorMap* map;
  int column;
};

// The producer. A step takes the Tensor Cores only 512 cycles, and a lone thread beside two busy warps took longer to
// start its loads. So a whole warp runs this, which keeps the inner loop short and in uniform registers.
template <bool kAlongColumns, bool kInPairs, bool kCooperative>
__device__ __forceinline__ void load_tiles(const Operands& problem, const Pipeline<kCooperative>& pipeline) {
  constexpr int kStrips = kInPairs && !kCooperative ? 1 : 2;
  const int own = kInPairs ? pipeline.rank * kStrips : 0;
  for (int tile = 0, index = 0, parity = 1; tile < pipeline.tiles; ++tile) {
    const int2 corner = pipeline.corner_of(tile);
    for (int term = 0; term < problem.terms; ++term) {
      const bool along_columns = kAlongColumns && term >= problem.fp8_terms;
      const StripOfB strips[] = {{problem, corner.x, term, own}, {problem, corner.x, term, own + 1}};
#pragma unroll 1
      for (int depth = 0, end = problem.steps_of_term[term] * kTileSide; depth < end; depth += kTileSide) {
        const Barrier filled = pipeline.filled(index);
        const uint32_t stage = pipeline.stage(index);
        pipeline.emptied(index).await(parity);
        if (is_elected()) {
          filled.arrive_and_announce(pipeline.kStageBytes);
          copy_tile(stage, problem.a[term], corner.y, depth, filled);
#pragma unroll
          for (int i = 0; i < kStrips; ++i) {
            copy_tile(stage + (2 + own + i) * kTileBytes, *strips[i].map, along_columns ? depth : strips[i].column,
                      along_columns ? strips[i].column : depth, filled, kInPairs);
          }
        }
        if (++index == pipeline.kStages) index = 0, parity ^= 1;
      }
    }
    // What the epilogue reads comes into L2 no sooner, or it would leave again.
#pragma unroll
    for (int i = 0; i < 4 && !kCooperative; ++i) {
      if (i / 2 < problem.epilogue_reads && is_elected())
        prefetch_tile(problem.epilogue_inputs[i / 2], corner.y, corner.x + i % 2 * kTileSide);
    }
  }
}

// A group's main loop for one tile. The two sums are its upper and lower rows or, if cooperative, the left and right
// columns of the group's 64 rows.
template <bool kCooperative>
class MainLoop {
 public:
  __device__ __forceinline__ MainLoop(const Operands& problem, const Pipeline<kCooperative>& pipeline, int tile,
                                      int group, Accumulator& first, Accumulator& second)
      : pipeline_(pipeline),
        first_(first),
        second_(second),
        steps_(problem.steps),
        next_group_(!kCooperative && tile + 1 < pipeline.tiles ? 1 - group : -1),
        index_(tile * problem.steps % pipeline.kStages),
        parity_(tile * problem.steps / pipeline.kStages & 1) {
    if constexpr (!kCooperative) {
      // The first GEMM ignores them, but the compiler would keep their registers through the epilogue.
#pragma unroll
      for (int i = 0; i < kWgmmaColumns / 2; ++i) first[i] = second[i] = 0;
      if (tile > 0) await_turn(group);
    }
  }

  __device__ __forceinline__ int steps_left() const { return steps_ - step_; }

  // start(a, b, adds) starts the wgmmas of one stage.
  template <class Start>
  __device__ __forceinline__ void take(int steps, Start start) {
    for (const int end = step_ + steps; step_ < end; ++step_) {
      pipeline_.filled(index_).await(parity_);
      const uint32_t stage = pipeline_.stage(index_);
      wgmma_fence();
      start(stage, stage + 2 * kTileBytes, step_ > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (step_ > 0) release();
      previous_ = index_;
      if (++index_ == pipeline_.kStages) index_ = 0, parity_ ^= 1;
    }
    if (steps > 0 && step_ == steps_ && next_group_ >= 0) give_turn(next_group_);
  }

  // So that the sums can be read.
  __device__ __forceinline__ void wait() {
    wgmma_wait();
    pin(first_);
    pin(second_);
  }

  __device__ __forceinline__ void finish() {
    wait();
    release();
  }

 private:
  __device__ __forceinline__ void release() const {
    if (const int lane = threadIdx.x % kWarpSize; lane < pipeline_.together)
      pipeline_.emptied(previous_).arrive_in(lane);
  }

  const Pipeline<kCooperative>& pipeline_;
  Accumulator& first_;
  Accumulator& second_;
  int steps_;
  int next_group_;
  int index_;
  int parity_;
  int step_ = 0;
  int previous_ = 0;
};

// This lane's two biases of each half of the tile at that column.
__device__ __forceinline__ uint2 biases_of(const Operands& problem, int left) {
  const auto of_half = [&](int half) {
    const int column = (problem.side_by_side ? left / 2 : left + half * kTileSide) + threadIdx.x % kWarpSize * 2;
    const bool has_bias = problem.biases[half] != nullptr && column < problem.width;
    return has_bias ? *reinterpret_cast<const uint32_t*>(problem.biases[half] + 2 * column) : 0;
  };
  return {of_half(0), of_half(1)};
}

// Rounds the warp's 16 rows into shared memory, two pieces at a time. place_of(piece) is this lane's address for
// store_square().
template <class T, bool kAddsBias, class Place>
__device__ __forceinline__ void stage_sums(const Accumulator& sums, float factor, uint2 biases, Place place_of) {
  const auto biases_at = [&](int piece) {
    return kAddsBias ? __shfl_sync(kFullWarp, piece < 8 ? biases.x : biases.y, piece % 8 * 4 + threadIdx.x % 4) : 0;
  };
#pragma unroll
  for (int square = 0; square < kSide / 16; ++square) {
    Eight values;
    const uint32_t own[] = {biases_at(2 * square), biases_at(2 * square + 1)};
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      values[i] = sums[square * kPackSize + i] * factor;
      if constexpr (kAddsBias) values[i] += widen(reinterpret_cast<const Pack<T, 2>&>(own[i / 4]))[i % 2];
    }
    const Pack<T, kPackSize> rounded = narrow<T>(values);
    store_square<false>(place_of(2 * square), reinterpret_cast<const uint4&>(rounded));
  }
}

// A whole kernel, in which groups 0 and 1 call work(pipeline, group). If cooperative, so do the first three warps of
// group 2. With kAlongColumns, b's rows run along the GEMM's columns.
template <bool kAlongColumns, bool kCooperative, class Work>
__device__ __forceinline__ void run_pipeline(const Operands& problem, Work work) {
  const Pipeline<kCooperative> pipeline(start_of_tiles(), problem);
  if (threadIdx.x < pipeline.kStages) {
    pipeline.filled(threadIdx.x).start(1);
    pipeline.emptied(threadIdx.x).start((kCooperative ? 8 : 4) * pipeline.together);
    if (kCooperative && threadIdx.x < 2) {
      pipeline.room_filled(threadIdx.x).start(8);
      pipeline.room_emptied(threadIdx.x).start(4);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  sync_cluster();
  await_inputs();
  // No block may end while its partner can still write to it.
  const int group = own_group();
  if constexpr (kCooperative) {
    own_warp() == kThreads / kWarpSize - 1 ? load_tiles<kAlongColumns, true>(problem, pipeline) : work(pipeline, group);
    sync_cluster();
  } else if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (own_warp() % 4 == 0) {
      pipeline.together == 2 ? load_tiles<kAlongColumns, true>(problem, pipeline)
                             : load_tiles<kAlongColumns, false>(problem, pipeline);
    }
    sync_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    work(pipeline, group);
    sync_cluster();
  }
}

#endif

}  // namespace mezzo::tile_pipeline
