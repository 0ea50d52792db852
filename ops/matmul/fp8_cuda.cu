// Casts to FP8. An activation that is pending on the matrix, or its slope, is applied as it loads and never stored.

#include <cuda_fp8.h>

#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/elementwise/activations.cuh"
#include "mezzo/ops/elementwise/epilogue.h"
#include "mezzo/ops/matmul/fp8_kernels.h"

namespace mezzo {
namespace {

// A thread takes a square of 8 by 8, which it transposes in registers. A warp's squares are 4 down by 8 across, so that
// both its copies are written in whole sectors. A block's warps are 4 down by 2 across.
constexpr int kSquare = kPackSize;
constexpr int kTile = 16 * kSquare;
constexpr int kWarpsDown = 4;
using Eight = Floats<kSquare>;

enum class Source : uint8_t { kStored, kActivation, kSlope };

struct Matrix {
  struct Loaded {
    uint4 x;
    uint4 dy;
  };

  template <Source kSource>
  __device__ __forceinline__ Loaded load(int64_t offset) const {
    const auto words = [&](const __half* of) { return *reinterpret_cast<const uint4*>(of + offset); };
    return {words(x), kSource == Source::kSlope ? words(dy) : uint4{}};
  }

  // Calls work(values_of), where values_of(loaded) gives what the separate op would have stored.
  template <Source kSource, class Work>
  __device__ __forceinline__ void with_values(Work work) const {
    const auto wide = [](const uint4& words) { return widen(reinterpret_cast<const Pack<__half, kSquare>&>(words)); };
    if constexpr (kSource == Source::kStored) {
      work([&](const Loaded& loaded) { return wide(loaded.x); });
    } else {
      with_activation(activation, [&](auto function) {
        work([&](const Loaded& loaded) {
          Eight values = wide(loaded.x);
          Eight gradients = wide(loaded.dy);
          if constexpr (kSource == Source::kActivation) flag.raise_if(!are_finite(values));
#pragma unroll
          for (int i = 0; i < kSquare; ++i) gradients[i] *= function(values[i]);
          return widen(narrow<__half>(kSource == Source::kSlope ? gradients : values));
        });
      });
    }
  }

  const __half* x;
  const __half* dy;
  Op activation;
  OverflowFlag flag;
};

// Inf becomes NaN, which no cast saturates and fmaxf passes over.
__device__ __forceinline__ float scaled_or_nan(float value, float scale) { return fmaf(value, 0, value * scale); }

// Without FP8 instructions this is long, and never runs.
#if __CUDA_ARCH__ < 890
__noinline__
#endif
    __device__ uint32_t encode_four(float4 values, bool in_e4m3) {
  return in_e4m3 ? __nv_fp8x4_e4m3(values).__x : __nv_fp8x4_e5m2(values).__x;
}

// Of four rows of four bytes.
__device__ __forceinline__ uint4 transposed(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint2 upper{__byte_perm(a, b, 0x5140), __byte_perm(a, b, 0x7362)};
  const uint2 lower{__byte_perm(c, d, 0x5140), __byte_perm(c, d, 0x7362)};
  return {__byte_perm(upper.x, lower.x, 0x5410), __byte_perm(upper.x, lower.x, 0x7632),
          __byte_perm(upper.y, lower.y, 0x5410), __byte_perm(upper.y, lower.y, 0x7632)};
}

// Floats that are not negative have the order of their bits.
__device__ void raise_maximum(Fp8Sighting* sighting, float own) {
  const float largest = block_reduce(own, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x == 0 && largest > sighting->maximum)
    atomicMax(reinterpret_cast<int*>(&sighting->maximum), __float_as_int(largest));
}

template <Source kSource>
__global__ void __launch_bounds__(kBlockThreads) measure_kernel(Fp8Cast cast, Matrix matrix) {
  await_inputs();
  if (!cast.measures()) return;
  float largest = 0;
  matrix.with_values<kSource>([&](auto values_of) {
    for_each_index(cast.rows * cast.columns / kSquare, [&](int64_t pack) {
      const Eight values = values_of(matrix.load<kSource>(pack * kSquare));
      for (int i = 0; i < kSquare; ++i) largest = fmaxf(largest, fabsf(scaled_or_nan(values[i], 1)));
    });
  });
  raise_maximum(cast.sighting, largest);
}

// Adds up the block's sums of each column, in a fixed order.
__device__ __forceinline__ void store_column_sums(Eight own, int place, int64_t count, float* sums) {
  __shared__ Eight of_warp[kWarpsDown][kTile / kSquare];
#pragma unroll
  for (int i = 0; i < kSquare; ++i) {
    for (int step = 8; step < kWarpSize; step *= 2) own[i] += __shfl_xor_sync(kFullWarp, own[i], step);
  }
  if (threadIdx.x % kWarpSize < 8) of_warp[threadIdx.x / kWarpSize % kWarpsDown][place] = own;
  __syncthreads();
  if (threadIdx.x >= kTile || threadIdx.x >= count) return;
  float total = 0;
  for (const auto& warp : of_warp) total += warp[threadIdx.x / kSquare][threadIdx.x % kSquare];
  sums[threadIdx.x] = total;
}

// It rounds once, from the exact product of a value and the scale. After a measurement the maximum cannot rise, so
// blocks that read it for their scale agree.
template <Source kSource>
__global__ void __launch_bounds__(kBlockThreads, kSource == Source::kSlope ? 2 : 3)
    cast_kernel(Fp8Cast cast, Matrix matrix, unsigned across, float* partial_sums) {
  const int place = threadIdx.x / (kWarpsDown * kWarpSize) * 8 + threadIdx.x % 8;
  const int64_t left = int64_t{blockIdx.x % across} * kTile;
  const int64_t column = left + place * kSquare;
  const int64_t top = int64_t{blockIdx.x / across} * kTile + threadIdx.x / 8 % (4 * kWarpsDown) * kSquare;
  const int64_t rows = column < cast.columns ? cast.rows - top : 0;
  Matrix::Loaded loaded[kSquare] = {};
  await_inputs();
#pragma unroll
  for (int r = 0; r < kSquare; ++r) {
    if (r < rows) loaded[r] = matrix.load<kSource>((top + r) * cast.columns + column);
  }
  const float scale = cast.scale();
  uint2 codes[kSquare];
  Eight sums{};
  float largest = 0;
  int clipped = 0;
  matrix.with_values<kSource>([&](auto values_of) {
#pragma unroll
    for (int r = 0; r < kSquare; ++r) {
      Eight values = values_of(loaded[r]);
#pragma unroll
      for (int i = 0; i < kSquare; ++i) {
        sums[i] += values[i];
        values[i] = scaled_or_nan(values[i], scale);
        largest = fmaxf(largest, fabsf(values[i]));
        clipped += fabsf(values[i]) > cast.format.largest;
      }
      codes[r] = {encode_four({values[0], values[1], values[2], values[3]}, cast.format.is_e4m3()),
                  encode_four({values[4], values[5], values[6], values[7]}, cast.format.is_e4m3())};
    }
  });
#pragma unroll
  for (int r = 0; r < kSquare; ++r) {
    if (cast.straight != nullptr && r < rows)
      *reinterpret_cast<uint2*>(cast.straight + (top + r) * cast.columns + column) = codes[r];
  }
  if (const int64_t pitch = round_up(cast.rows, kFp8Multiple);
      cast.transposed != nullptr && column < cast.columns && top < pitch) {
    const auto store_four = [&](int first, uint4 upper, uint4 lower) {
      const uint2 columns[] = {{upper.x, lower.x}, {upper.y, lower.y}, {upper.z, lower.z}, {upper.w, lower.w}};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        *reinterpret_cast<uint2*>(cast.transposed + (column + first + i) * pitch + top) = columns[i];
    };
    store_four(0, transposed(codes[0].x, codes[1].x, codes[2].x, codes[3].x),
               transposed(codes[4].x, codes[5].x, codes[6].x, codes[7].x));
    store_four(4, transposed(codes[0].y, codes[1].y, codes[2].y, codes[3].y),
               transposed(codes[4].y, codes[5].y, codes[6].y, codes[7].y));
  }

  if constexpr (kSource == Source::kSlope)
    store_column_sums(sums, place, cast.columns - left, partial_sums + blockIdx.x / across * cast.columns + left);
  raise_maximum(cast.sighting, largest / scale);
  // Whole numbers, so the order of the atomics does not show below 2^24.
  if (clipped > 0) atomicAdd(&cast.sighting->clipped, static_cast<float>(clipped));
  if (blockIdx.x != 0 || threadIdx.x != 0) return;
  cast.sighting->count += static_cast<float>(cast.rows * cast.columns);
  *cast.inverse_scale = 1 / scale;
}

template <Source kSource>
Tensor cast_from(const Fp8Cast& cast, const PendingActivation& source) {
  const Device device = source.x.device();
  const Matrix matrix{source.x.data<__half>(), data_or_null<__half>(source.dy), source.op, overflow_flag(device)};
  const int64_t down = ceil_div(cast.rows, kTile);
  const auto across = static_cast<unsigned>(ceil_div(cast.columns, kTile));
  Tensor partial_sums;
  if (kSource == Source::kSlope) partial_sums = Tensor::empty({down, 1, cast.columns}, DType::kFloat32, device);
  const unsigned blocks = grid_for_packs(source.x.numel()).blocks.x;
  launch(measure_kernel<kSource>, {std::min<unsigned>(blocks, cuda_context().sm_count * 8)}, cast, matrix);
  launch(cast_kernel<kSource>, {static_cast<unsigned>(down * across)}, cast, matrix, across,
         data_or_null<float>(partial_sums));
  return partial_sums;
}

}  // namespace

Tensor cast_to_fp8(Cuda, const Fp8Cast& cast, const Tensor& matrix) {
  const auto pending = recipe_of<PendingActivation>(matrix);
  if (!pending) return cast_from<Source::kStored>(cast, {Op::kRelu, matrix});
  return pending->dy.defined() ? cast_from<Source::kSlope>(cast, *pending)
                               : cast_from<Source::kActivation>(cast, *pending);
}

}  // namespace mezzo
