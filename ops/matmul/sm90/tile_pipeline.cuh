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

// An adapter's term fills only so much of its one step.
inline constexpr int kNarrow = 16;

// The terms of a sum of GEMMs take their steps one after another: those in FP8 first, and narrow ones last.
struct Operands {
  CUtensorMap a[kMostGemmTerms];
  CUtensorMap b[kMostGemmTerms];
  int steps_of_term[kMostGemmTerms];
  const float* inverse_scales[kMostGemmTerms][2];
  int terms;
  int fp8_terms;
  int narrow_terms;
  int rows;
  int columns;
  int steps;  // along the inner dimensions of all
  int blocks_together;
  int band;  // so many rows of tiles, or of their pairs, go through the columns together
  // Two sums whose first terms have one a: each has half of every tile, at half of its column. Any other term is
  // zero in one half.
  bool side_by_side;
  CUtensorMap right_b;
  const float* inverse_scale_of_right_b;
  bool is_right[kMostGemmTerms];
  // Matrices of the result's shape that the epilogue reads.
  CUtensorMap epilogue_inputs[2];
  int epilogue_reads;
};

inline bool fits(const Gemm& problem) {
  constexpr int64_t kLimit = 1 << 30;
  return has_warpgroups() && problem.rows >= kSide &&
         std::max({problem.rows, problem.columns, problem.flops() > 0x1p48 ? kLimit : problem.inner}) < kLimit;
}

// With `in_pairs`, two blocks share each load of b. The sum `left`, if any, goes beside `sum`.
inline Operands operands_of(const GemmTask& sum, bool in_pairs, const GemmTask* left = nullptr) {
  Gemm gemm = sum.problem;
  const auto tiles_of_b = [&](const GemmTerm& term) {
    gemm.inner = term.fp8 ? term.inner / 2 : term.inner;  // two bytes travel as one element
    gemm.transpose_b = term.fp8 || sum.problem.transpose_b;
    return tiles_of(term.b.data(), {gemm.stride_of_b(), gemm.transpose_b ? gemm.columns : gemm.inner},
                    {1, gemm.stride_of_b()});
  };
  Operands all{.rows = static_cast<int>(gemm.rows),
               .columns = static_cast<int>(left != nullptr ? 2 * round_up(gemm.columns, kTileSide) : gemm.columns),
               .blocks_together = in_pairs ? 2 : 1,
               .side_by_side = left != nullptr};
  std::vector<std::pair<GemmTerm, bool>> terms;
  for (const GemmTerm& term : (left != nullptr ? *left : sum).terms()) terms.emplace_back(term, false);
  if (left != nullptr) {
    for (const GemmTerm& term : sum.more) terms.emplace_back(term, true);
    all.right_b = tiles_of_b(sum.terms().front());
    if (sum.fp8) all.inverse_scale_of_right_b = sum.fp8->b.inverse_scale.data<float>();
  }
  std::stable_sort(terms.begin() + 1, terms.end(),
                   [](const auto& one, const auto& other) { return comes_before(one.first, other.first); });
  for (const auto& [term, is_right] : terms) {
    const int place = all.terms++;
    all.b[place] = tiles_of_b(term);
    all.a[place] = tiles_of(term.a.data(), {gemm.inner, gemm.rows}, {1, gemm.inner}, kSide);
    all.steps += all.steps_of_term[place] = static_cast<int>(ceil_div(gemm.inner, kTileSide));
    all.is_right[place] = is_right;
    all.narrow_terms += !term.fp8 && term.inner <= kNarrow ? 1 : 0;
    if (!term.fp8) continue;
    ++all.fp8_terms;
    all.inverse_scales[place][0] = term.fp8->a.inverse_scale.data<float>();
    all.inverse_scales[place][1] = term.fp8->b.inverse_scale.data<float>();
  }
  // A large b would leave L2 before the next row of tiles reads it again.
  constexpr int64_t kMostBytesOfB = 6 << 20;
  constexpr int kBand = 16;
  all.band = int64_t{all.columns} * all.steps * kRowBytes > kMostBytesOfB ? kBand / all.blocks_together : 1;
  return all;
}

inline void add_epilogue_input(Operands& operands, const Tensor& matrix) {
  operands.epilogue_inputs[operands.epilogue_reads++] =
      tiles_of(matrix.data(), {operands.columns, operands.rows}, {1, operands.columns}, kSide);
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
  __device__ Pipeline(uint32_t shared, const Operands& problem)
      : start(shared),
        together(problem.blocks_together),
        rank(blockIdx.x % together),
        band(problem.band),
        across((problem.columns + kSide - 1) / kSide),
        down((problem.rows + kSide * together - 1) / (kSide * together)) {
    const int clusters = gridDim.x / together;
    tiles = (across * down - static_cast<int>(blockIdx.x) / together + clusters - 1) / clusters;
  }

  __device__ int2 corner_of(int tile) const {
    const int index = blockIdx.x / together + tile * (gridDim.x / together);
    const int top = index / (across * band) * band;
    const int height = min(band, down - top);
    const int within = index - top * across;
    return {within / height * kSide, ((top + within % height) * together + rank) * kSide};
  }
  __device__ uint32_t stage(int index) const { return start + index * kStageBytes; }
  __device__ Barrier filled(int index) const { return {start + kBarriersAt + index * 8}; }
  __device__ Barrier emptied(int index) const { return filled(kStages + index); }
  __device__ uint32_t room_of_group(int group) const { return stage(kStages) + group * 4 * kWarpBytes; }

  uint32_t start;
  int together;
  int rank;
  int band;
  int across;
  int down;
  int tiles;
};

// One half of a tile of b, through the steps of a term.
struct HalfOfB {
  __device__ __forceinline__ HalfOfB(const Operands& problem, int left, int term, int half)
      : map(problem.side_by_side && term == 0 && half == 1 ? &problem.right_b : &problem.b[term]),
        column(problem.side_by_side ? left / 2 : left + half * kTileSide) {
    if (problem.side_by_side && term > 0 && problem.is_right[term] != (half == 1)) column = -kTileSide;
  }

  const CUtensorMap* map;
  int column;
};

// The producer. A step takes the Tensor Cores only 512 cycles, and a lone thread beside two busy warps took longer to
// start its loads. So a whole warp runs this, which keeps the inner loop short and in uniform registers.
template <bool kAlongColumns, bool kInPairs>
__device__ __forceinline__ void load_tiles(const Operands& problem, const Pipeline& pipeline) {
  const int own = kInPairs ? pipeline.rank : 0;
  for (int tile = 0, index = 0, parity = 1; tile < pipeline.tiles; ++tile) {
    const int2 corner = pipeline.corner_of(tile);
    for (int term = 0; term < problem.terms; ++term) {
      const bool along_columns = kAlongColumns && term >= problem.fp8_terms;
      const HalfOfB halves[] = {{problem, corner.x, term, own}, {problem, corner.x, term, 1}};
#pragma unroll 1
      for (int depth = 0, end = problem.steps_of_term[term] * kTileSide; depth < end; depth += kTileSide) {
        const Barrier filled = pipeline.filled(index);
        const uint32_t stage = pipeline.stage(index);
        pipeline.emptied(index).await(parity);
        if (is_elected()) {
          filled.arrive_and_announce(kStageBytes);
          copy_tile(stage, problem.a[term], corner.y, depth, filled);
#pragma unroll
          for (int i = 0; i < (kInPairs ? 1 : 2); ++i) {
            copy_tile(stage + (2 + own + i) * kTileBytes, *halves[i].map, along_columns ? depth : halves[i].column,
                      along_columns ? halves[i].column : depth, filled, kInPairs);
          }
        }
        if (++index == kStages) index = 0, parity ^= 1;
      }
    }
    // What the epilogue reads comes into L2 no sooner, or it would leave again.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i / 2 < problem.epilogue_reads && is_elected())
        prefetch_tile(problem.epilogue_inputs[i / 2], corner.y, corner.x + i % 2 * kTileSide);
    }
  }
}

// The main loop of one tile.
class MainLoop {
 public:
  __device__ __forceinline__ MainLoop(const Operands& problem, const Pipeline& pipeline, int tile, int group,
                                      Accumulator& upper, Accumulator& lower)
      : pipeline_(pipeline),
        upper_(upper),
        lower_(lower),
        steps_(problem.steps),
        next_group_(tile + 1 < pipeline.tiles ? 1 - group : -1),
        index_(tile * problem.steps % kStages),
        parity_(tile * problem.steps / kStages & 1) {
    // The first GEMM ignores them, but the compiler would keep their registers from one tile to the next.
#pragma unroll
    for (int i = 0; i < kWgmmaColumns / 2; ++i) upper[i] = lower[i] = 0;
    if (tile > 0) await_turn(group);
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
      if (++index_ == kStages) index_ = 0, parity_ ^= 1;
    }
    if (steps > 0 && step_ == steps_ && next_group_ >= 0) give_turn(next_group_);
  }

  // So that the sums can be read.
  __device__ __forceinline__ void wait() {
    wgmma_wait();
    pin(upper_);
    pin(lower_);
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

  const Pipeline& pipeline_;
  Accumulator& upper_;
  Accumulator& lower_;
  int steps_;
  int next_group_;
  int index_;
  int parity_;
  int step_ = 0;
  int previous_ = 0;
};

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
  const Pipeline pipeline(start_of_tiles(), problem);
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
    if (own_warp() % 4 == 0) {
      pipeline.together == 2 ? load_tiles<kAlongColumns, true>(problem, pipeline)
                             : load_tiles<kAlongColumns, false>(problem, pipeline);
    }
    sync_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    take_tiles(pipeline, group);
    sync_cluster();
  }
}

#endif

}  // namespace mezzo::tile_pipeline
