// Multiplies tiles by either schedule, and hands them to an epilogue in shared memory, rounded.

#pragma once

#include "mezzo/ops/matmul/sm90/tile_pipeline.cuh"

namespace mezzo::tile_pipeline {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A quarter of a tile is 16 of its upper rows, and then the same of its lower ones.
__device__ __forceinline__ int staged_place(int row, int piece) { return row * kSide * 2 + (piece ^ (row & 7)) * 16; }

template <class T, bool kAlongColumns, bool kCooperative>
class StagedTiles {
 public:
  __device__ __forceinline__ StagedTiles(const Operands& problem, const Pipeline<kCooperative>& pipeline, int group)
      : problem_(problem), pipeline_(pipeline), group_(group) {}

  // finish(corner, quarter, staged) is a warp's epilogue for those 32 rows of a tile. It calls staged() once, for their
  // address.
  template <class Finish>
  __device__ __forceinline__ void each(Finish finish) const {
    if constexpr (kCooperative) {
      for (int quarters = own_warp() % 4; quarters < 8 * pipeline_.tiles; quarters += 3) {
        const int room = quarters / 4 % 2;
        const int2 corner = pipeline_.corner_of(quarters / 8);
        finish(int2{corner.x + room * kSide, corner.y}, quarters % 4, [&] {
          pipeline_.room_filled(room).await(quarters / 8 % 2);
          return pipeline_.room(room) + quarters % 4 * kWarpBytes;
        });
        arrive(pipeline_.room_emptied(room));
      }
    } else {
      for (int tile = group_; tile < pipeline_.tiles; tile += 2) {
        const int2 corner = pipeline_.corner_of(tile);
        finish(corner, thread_in_group() / kWarpSize, [&] {
          const uint2 biases = biases_at(corner.x);
          Accumulator upper;
          Accumulator lower;
          multiply(tile, upper, lower);
          stage(upper, biases, rows_in(group_));
          stage(lower, biases, rows_in(group_) + kWarpBytes / 2);
          __syncwarp();
          return rows_in(group_);
        });
        __syncwarp();
      }
    }
  }

  // For one of the grid's threads that run epilogues.
  __device__ __forceinline__ bool is_leader() const {
    return blockIdx.x == 0 && threadIdx.x == (kCooperative ? 2 * kGroupThreads : 0);
  }

  // All that a cooperative block's groups 0 and 1 do.
  __device__ __forceinline__ void multiply_all() const {
    Accumulator sums[2] = {};
    for (int tile = 0; tile < pipeline_.tiles; ++tile) {
      // The Tensor Cores idle meanwhile.
      const int left = has_biases() ? pipeline_.corner_of(tile).x : 0;
      const uint2 biases[] = {biases_at(left), biases_at(left + kSide)};
      multiply(tile, sums[0], sums[1]);
#pragma unroll
      for (int room = 0; room < 2; ++room) {
        pipeline_.room_emptied(room).await(1 - tile % 2);
        stage(sums[room], biases[room], rows_in(room) + group_ * (kWarpBytes / 2));
        arrive(pipeline_.room_filled(room));
      }
    }
  }

 private:
  __device__ __forceinline__ uint32_t rows_in(int room) const {
    return pipeline_.room(room) + thread_in_group() / kWarpSize * kWarpBytes;
  }
  __device__ __forceinline__ bool has_biases() const {
    return !kAlongColumns && (problem_.biases[0] != nullptr || problem_.biases[1] != nullptr);
  }
  __device__ __forceinline__ uint2 biases_at(int left) const {
    return has_biases() ? biases_of(problem_, left) : uint2{};
  }
  __device__ __forceinline__ void arrive(Barrier barrier) const {
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) barrier.arrive_in(pipeline_.rank);
  }

  __device__ __forceinline__ void stage(const Accumulator& sums, uint2 biases, uint32_t to) const {
    const int lane = threadIdx.x % kWarpSize;
    const auto place_of = [&](int piece) { return to + staged_place(lane % 16, piece + lane / 16); };
    has_biases() ? stage_sums<T, true>(sums, 1, biases, place_of) : stage_sums<T, false>(sums, 1, biases, place_of);
  }

  __device__ __forceinline__ void multiply(int tile, Accumulator& first, Accumulator& second) const {
    MainLoop<kCooperative> loop(problem_, pipeline_, tile, group_, first, second);
    if constexpr (std::is_same_v<T, __half>) {
      // The sums of each FP8 term are in units of its own, and are then scaled to those of the next term.
      const auto unit_of = [&](int term) {
        return term < problem_.fp8_terms ? *problem_.inverse_scales[term][0] * *problem_.inverse_scales[term][1] : 1;
      };
      for (int term = 0; term < problem_.fp8_terms; ++term) {
        const float left = __fdividef(unit_of(term), unit_of(term + 1));
        const float right =
            problem_.side_by_side ? *problem_.inverse_scales[0][0] * *problem_.inverse_scale_of_right_b : left;
        take<std::conditional_t<kAlongColumns, E5m2, E4m3>, kTileSide, false>(loop, problem_.steps_of_term[term], first,
                                                                              second);
        loop.wait();
#pragma unroll
        for (int i = 0; i < kWgmmaColumns / 2; ++i) {
          first[i] *= i < kWgmmaColumns / 4 ? left : right;
          second[i] *= i < kWgmmaColumns / 4 ? left : right;
        }
        pin(first);
        pin(second);
      }
    }
    take<T, kTileSide, kAlongColumns>(loop, loop.steps_left() - problem_.narrow_terms, first, second);
    take<T, kNarrow, kAlongColumns>(loop, problem_.narrow_terms, first, second);
    loop.finish();
  }

  template <class Format, int kInner, bool kAlongOutput>
  __device__ __forceinline__ void take(MainLoop<kCooperative>& loop, int steps, Accumulator& first,
                                       Accumulator& second) const {
    loop.take(steps, [&](uint32_t a, uint32_t b, bool adds) {
      const SharedOperand<kAlongOutput> right{b};
      if constexpr (kCooperative) {
        issue_wgmma<Format, kInner>(first, second, SharedOperand<false>{a + group_ * kTileBytes}, right, adds);
      } else {
        issue_wgmma<Format, kInner>(first, SharedOperand<false>{a}, right, adds);
        issue_wgmma<Format, kInner>(second, SharedOperand<false>{a + kTileBytes}, right, adds);
      }
    });
  }

  const Operands& problem_;
  const Pipeline<kCooperative>& pipeline_;
  int group_;
};

// A whole kernel, in which each warp with epilogues to run calls finish_all(its StagedTiles).
template <class T, bool kAlongColumns, bool kCooperative, class FinishAll>
__device__ __forceinline__ void run_staged(const Operands& problem, FinishAll finish_all) {
  run_pipeline<kAlongColumns, kCooperative>(problem, [&](const Pipeline<kCooperative>& pipeline, int group) {
    const StagedTiles<T, kAlongColumns, kCooperative> tiles(problem, pipeline, group);
    if constexpr (kCooperative) {
      if (group < 2) return tiles.multiply_all();
    }
    finish_all(tiles);
  });
}

#endif

}  // namespace mezzo::tile_pipeline
