// A sum of GEMMs, as the warpgroup kernels take it.

#pragma once

#include "mezzo/ops/matmul/sm90/tma.cuh"
#include "mezzo/ops/matmul/task.h"

namespace mezzo::tile_pipeline {

inline constexpr int kSide = 2 * kTileSide;
// A warp's share of a tile in the epilogue.
inline constexpr int kWarpRows = 32;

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
  // Optional, for the left and the right half of each tile.
  const std::byte* biases[2];
  int width;  // of one sum
  // Matrices of the result's shape that the epilogue reads.
  CUtensorMap epilogue_inputs[2];
  int epilogue_reads;
};

inline bool fits(const Gemm& problem) {
  constexpr int64_t kLimit = 1 << 30;
  return has_warpgroups() && problem.rows >= kSide &&
         std::max({problem.rows, problem.columns, problem.flops() > 0x1p48 ? kLimit : problem.inner}) < kLimit;
}

// The sum `left`, if any, goes beside `sum`.
inline Operands operands_of(const GemmTask& sum, TileSchedule schedule, const GemmTask* left = nullptr) {
  const auto bias_of = [](const GemmTask& task) {
    return static_cast<const std::byte*>(task.bias.defined() ? task.bias.data() : nullptr);
  };
  Gemm gemm = sum.problem;
  const auto tiles_of_b = [&](const GemmTerm& term) {
    gemm.inner = term.fp8 ? term.inner / 2 : term.inner;  // two bytes travel as one element
    gemm.transpose_b = term.fp8 || sum.problem.transpose_b;
    return tiles_of(term.b.data(), {gemm.stride_of_b(), gemm.transpose_b ? gemm.columns : gemm.inner},
                    {1, gemm.stride_of_b()});
  };
  Operands all{.rows = static_cast<int>(gemm.rows),
               .columns = static_cast<int>(left != nullptr ? 2 * round_up(gemm.columns, kTileSide) : gemm.columns),
               .blocks_together = schedule == TileSchedule::kPingPong ? 1 : 2,
               .side_by_side = left != nullptr,
               .biases = {bias_of(left != nullptr ? *left : sum), bias_of(sum)},
               .width = static_cast<int>(gemm.columns)};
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

}  // namespace mezzo::tile_pipeline
