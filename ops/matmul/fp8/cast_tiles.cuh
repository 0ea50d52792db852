// What the kernels that only cast to FP8 have in common.

#pragma once

#include "mezzo/ops/elementwise/fp8_cast.cuh"

namespace mezzo::cast_tiles {

// A thread takes one square. A block's warps are 4 down, and 1 or 2 across.
inline constexpr int kSquare = kPackSize;
inline constexpr int kTile = 16 * kSquare;
inline constexpr int kWarpsDown = 4;

// Zeros beyond the first `rows`.
__device__ __forceinline__ void load_square(const __half* from, int64_t pitch, int rows, uint4 (&to)[kSquare]) {
#pragma unroll
  for (int r = 0; r < kSquare; ++r, from += pitch)
    to[r] = r < rows ? stream_in(reinterpret_cast<const uint4*>(from)) : uint4{};
}

__device__ __forceinline__ int rows_of_square(const Fp8Cast& cast, int64_t top, int64_t column) {
  return column < cast.columns ? static_cast<int>(min(cast.rows - top, int64_t{kSquare})) : 0;
}

__device__ __forceinline__ void store_codes(const Fp8Square& codes, const Fp8Cast& cast, int64_t top, int64_t column) {
  codes.store_straight(cast, top, column);
  const int64_t pitch = round_up(cast.rows, kFp8Multiple);
  if (cast.transposed == nullptr || column >= cast.columns || top >= pitch) return;
  codes.each_column(
      [&](int i, uint2 line) { *reinterpret_cast<uint2*>(cast.transposed + (column + i) * pitch + top) = line; });
}

// Of this thread's square in a tile.
__device__ __forceinline__ int2 place_of_square() {
  return make_int2(threadIdx.x / (kWarpsDown * kWarpSize) * 8 + threadIdx.x % 8, threadIdx.x / 8 % (4 * kWarpsDown));
}

// The second turn seldom has work, so a profile does not count its bytes, and it gets few blocks.
inline Scoped<WorkWatcher*> as_counted_unless(bool is_second_turn) {
  return {thread_context().watcher, is_second_turn ? nullptr : thread_context().watcher};
}
inline unsigned blocks_of_second_turn(unsigned tiles) { return std::min<unsigned>(tiles, 2 * cuda_context().sm_count); }

// Fp8Cast::measures(), for use before await_inputs().
__device__ __forceinline__ bool will_measure(const Fp8Cast& cast) {
  return cast.is_wanted() && (cast.earlier == nullptr || __ldcg(&cast.earlier->trusted) == 0);
}

}  // namespace mezzo::cast_tiles
