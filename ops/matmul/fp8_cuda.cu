#include <cuda_fp8.h>

#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/matmul/fp8_kernels.h"

namespace mezzo {
namespace {

// Each thread reads 16 values of a row, and writes 16 bytes of a row and 16 of a column.
constexpr int kRun = kFp8Multiple;
constexpr int kTile = 64;
constexpr int kRunsAcross = kTile / kRun;
static_assert(kTile * kRunsAcross == kBlockThreads);

__device__ float finite_size(float value) { return is_finite(value) ? fabsf(value) : 0; }

// Floats that are not negative have the order of their bits.
__device__ void raise_maximum(Fp8Sighting* sighting, float own) {
  const float largest = block_reduce(own, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<int*>(&sighting->maximum), __float_as_int(largest));
}

__global__ void __launch_bounds__(kBlockThreads) measure_kernel(Fp8Cast cast, const __half* matrix) {
  await_inputs();
  if (!cast.measures()) return;
  float largest = 0;
  for_each_index(cast.rows * cast.columns / kPackSize, [&](int64_t pack) {
    const Floats<kPackSize> values = widen(load_pack<kPackSize>(matrix + pack * kPackSize));
    for (int i = 0; i < kPackSize; ++i) largest = fmaxf(largest, finite_size(values[i]));
  });
  raise_maximum(cast.sighting, largest);
}

// It rounds once, from the exact product of a value and the scale. After a measurement the maximum cannot rise, so
// blocks that read it for their scale agree.
__global__ void __launch_bounds__(kBlockThreads) cast_kernel(Fp8Cast cast, const __half* matrix) {
  __shared__ uint8_t tile[kTile][kTile + 4];
  await_inputs();
  const float scale = cast.scale();
  const int64_t across = ceil_div(cast.columns, kTile);
  const int64_t first_row = blockIdx.x / across * kTile;
  const int64_t first_column = blockIdx.x % across * kTile;
  const int line = threadIdx.x / kRunsAcross;
  const int start = threadIdx.x % kRunsAcross * kRun;

  Pack<uint8_t, kRun> codes{};
  float largest = 0;
  int clipped = 0;
  if (first_row + line < cast.rows && first_column + start < cast.columns) {
    const int64_t offset = (first_row + line) * cast.columns + first_column + start;
    const Floats<kRun> values = widen(load_pack<kRun>(matrix + offset));
    for (int i = 0; i < kRun; ++i) {
      const float scaled = values[i] * scale;
      largest = fmaxf(largest, finite_size(values[i]));
      clipped += finite_size(scaled) > cast.format.largest;
      codes[i] = !is_finite(scaled)
                     ? Fp8Format::kNan
                     : __nv_cvt_float_to_fp8(scaled, __NV_SATFINITE, cast.format.is_e4m3() ? __NV_E4M3 : __NV_E5M2);
    }
    if (cast.straight != nullptr) store_pack(cast.straight + offset, codes);
  }
  for (int i = 0; i < kRun; ++i) tile[line][start + i] = codes[i];
  __syncthreads();
  if (cast.transposed != nullptr && first_column + line < cast.columns && first_row + start < cast.rows) {
    for (int i = 0; i < kRun; ++i) codes[i] = tile[start + i][line];
    store_pack(cast.transposed + (first_column + line) * round_up(cast.rows, kRun) + first_row + start, codes);
  }

  raise_maximum(cast.sighting, largest);
  clipped = block_reduce(clipped);
  if (threadIdx.x != 0) return;
  // Whole numbers, so the order of the atomics does not show below 2^24.
  if (clipped > 0) atomicAdd(&cast.sighting->clipped, static_cast<float>(clipped));
  if (blockIdx.x != 0) return;
  cast.sighting->count += static_cast<float>(cast.rows * cast.columns);
  *cast.inverse_scale = 1 / scale;
}

}  // namespace

void cast_to_fp8(Cuda, const Fp8Cast& cast, const Tensor& matrix) {
  const auto* values = matrix.data<const __half>();
  const unsigned blocks = grid_for(matrix.numel() / kPackSize).blocks.x;
  launch(measure_kernel, {std::min<unsigned>(blocks, cuda_context().sm_count * 8)}, cast, values);
  launch(cast_kernel, {static_cast<unsigned>(ceil_div(cast.rows, kTile) * ceil_div(cast.columns, kTile))}, cast,
         values);
}

}  // namespace mezzo
