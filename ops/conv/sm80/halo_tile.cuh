#pragma once

// What the kernels share that hold a halo tile of pixels in shared memory.

#include "mezzo/ops/conv/sm80/gather.cuh"
#include "mezzo/ops/matmul/cp_async.cuh"

namespace mezzo {

inline constexpr int kHaloTaps = 9;

// Whether its filters are 3x3, and its rows short enough for a halo tile's halo.
inline bool fits_halo_tiles(const ConvTask& task) {
  const auto& [batch, rows, columns, in, out, groups] = task.geometry;
  const auto fits = [](const ConvAxis& axis) {
    return axis.filter == 3 && axis.padding == 1 && axis.length % axis.stride == 0;
  };
  return Gather::supports(task) && fits(rows) && fits(columns) && rows.stride == columns.stride &&
         columns.length <= 256 &&
         batch * (rows.length + 1) * (columns.length + 1) * std::max(in, out) < int64_t{1} << 31;
}

// Starts to copy a pack of that pixel, or zeros for a blank.
template <class T>
__device__ __forceinline__ void copy_pixel(uint4* to, const T* of_first_pixel, int pixel, int channels) {
  copy_piece(shared_address(to), of_first_pixel + max(pixel, 0) * channels, pixel >= 0);
}

}  // namespace mezzo
