// Casts a gated unit's result and its two gradients to FP8, in one pass that stores none of them in 16 bits.

#include "mezzo/ops/elementwise/gated_unit.cuh"
#include "mezzo/ops/matmul/fp8/cast_tiles.cuh"
#include "mezzo/ops/matmul/fp8/kernels.h"

namespace mezzo {
namespace {

using namespace cast_tiles;

// A thread holds three squares, so blocks are narrow.
constexpr int kGatedThreads = kWarpsDown * kWarpSize;
constexpr int kGatedColumns = kTile / 2;

struct GatedJob {
  Op activation;
  const __half* gate;
  const __half* up;
  const __half* dy;
  Fp8Cast result;
  Fp8Cast of_gate;
  Fp8Cast of_up;
  unsigned across;
  unsigned tiles;
  OverflowFlag flag;
};

template <bool kBackward>
__device__ __forceinline__ void cast_gated_tile(const GatedJob& job, unsigned tile, bool is_second_turn) {
  const Fp8Cast& sizes = kBackward ? job.of_gate : job.result;
  const auto [across, down] = place_of_square();
  const int64_t top = int64_t{tile / job.across} * kTile + down * kSquare;
  const int64_t column = int64_t{tile % job.across} * kGatedColumns + across * kSquare;
  uint4 words[3][kSquare];
  const __half* const matrices[] = {job.gate, job.up, job.dy};
#pragma unroll
  for (int i = 0; i < (kBackward ? 3 : 2); ++i)
    load_square(matrices[i] + top * sizes.columns + column, sizes.columns, rows_of_square(sizes, top, column),
                words[i]);
  Fp8Encoder<true> encoders[] = {
      {job.result, is_second_turn}, {job.of_gate, is_second_turn}, {job.of_up, is_second_turn}};
  Fp8Square codes[3];
  bool overflows = false;
  with_activation(job.activation, [&](auto function) {
#pragma unroll
    for (int r = 0; r < kSquare; ++r) {
      const GatedPack<__half> unit(words[0][r], words[1][r], function);
      overflows |= unit.overflows();
      codes[0].rows[r] = encoders[0].encode(unit.result, true);
      if constexpr (kBackward) {
        codes[1].rows[r] = encoders[1].encode(unit.of_gate(words[2][r]), false);
        codes[2].rows[r] = encoders[2].encode(unit.of_up(words[2][r]), false);
      }
    }
  });
  if constexpr (!kBackward) job.flag.raise_if(overflows);
  const Fp8Cast* const casts[] = {&job.result, &job.of_gate, &job.of_up};
#pragma unroll
  for (int i = 0; i < (kBackward ? 3 : 1); ++i) {
    if (encoders[i].writes()) store_codes(codes[i], *casts[i], top, column);
  }
#pragma unroll
  for (int i = 0; i < (kBackward ? 3 : 1); ++i) encoders[i].report(tile == 0 && threadIdx.x == 0);
}

template <bool kBackward>
__global__ void __launch_bounds__(kGatedThreads, kBackward ? 3 : 4)
    gated_cast_kernel(const __grid_constant__ GatedJob job, bool is_second_turn) {
  const bool is_idle =
      is_second_turn && !will_measure(job.result) && !will_measure(job.of_gate) && !will_measure(job.of_up);
  // One block's wait keeps the kernels after this one behind the first turn.
  if (is_idle && blockIdx.x > 0) return;
  await_inputs();
  for (unsigned tile = blockIdx.x; !is_idle && tile < job.tiles; tile += gridDim.x)
    cast_gated_tile<kBackward>(job, tile, is_second_turn);
}

}  // namespace

void cast_gated_unit(Cuda, const GatedCasts& casts) {
  const Tensor& gate = casts.unit.gate;
  const Fp8Cast& sizes = casts.dy.defined() ? casts.of_gate : casts.result;
  const auto across = static_cast<unsigned>(ceil_div(sizes.columns, kGatedColumns));
  const GatedJob job = [&] {
    const auto counted = as_counted_unless(casts.had_first_turn);
    return GatedJob{casts.unit.op,
                    gate.data<__half>(),
                    casts.unit.up.data<__half>(),
                    data_or_null<__half>(casts.dy),
                    casts.result,
                    casts.of_gate,
                    casts.of_up,
                    across,
                    across * static_cast<unsigned>(ceil_div(sizes.rows, kTile)),
                    overflow_flag(gate.device())};
  }();
  const auto kernel = casts.dy.defined() ? gated_cast_kernel<true> : gated_cast_kernel<false>;
  if (!casts.had_first_turn) launch(kernel, {job.tiles, kGatedThreads}, job, false);
  launch(kernel, {blocks_of_second_turn(job.tiles), kGatedThreads}, job, true);
}

}  // namespace mezzo
