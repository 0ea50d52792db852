// A matrix times a vector, at the speed of reading the matrix. Sums are FP32 and round once, as they are stored.

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/matmul/routes.h"

namespace mezzo {
namespace {

// A thread has this many loads in flight.
constexpr int kDepth = 4;

// Calls use(slot, i) for i = first, first + step, ... below `end`, each after load(slot, i).
template <class Slot, class Load, class Use>
__device__ __forceinline__ void stream_through(int64_t first, int64_t step, int64_t end, Load load, Use use) {
  for (; first < end; first += kDepth * step) {
    Slot slots[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      if (first + k * step < end) load(slots[k], first + k * step);
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      if (first + k * step < end) use(slots[k], first + k * step);
    }
  }
}

// Each stored row gives one result. A row has a warp, or a whole block.
template <class T, int N>
__global__ void __launch_bounds__(kBlockThreads) row_dots_kernel(const T* matrix, const T* vector, int64_t rows,
                                                                 int64_t width, const T* bias, int bias_step, T* out) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  await_inputs();
  if (row >= rows) return;
  const T* start = matrix + row * width;
  float total = 0;
  stream_through<Pack<T, N>>(
      threadIdx.x * N, blockDim.x * N, width, [&](auto& slot, int64_t i) { slot = load_pack<N>(start + i); },
      [&](auto& slot, int64_t i) {
        const Floats<N> left = widen(slot);
        const Floats<N> right = widen(load_pack<N>(vector + i));
#pragma unroll
        for (int j = 0; j < N; ++j) total = fmaf(left[j], right[j], total);
      });
  if (blockDim.y == 1) {
    total = block_reduce(total);
  } else {
    for (int step = kWarpSize / 2; step > 0; step /= 2) total += __shfl_xor_sync(kFullWarp, total, step);
  }
  if (threadIdx.x == 0)
    out[row] = static_cast<T>(bias != nullptr ? total + static_cast<float>(bias[row * bias_step]) : total);
}

// Each stored column gives one result. blockIdx.y takes a slice of the rows, and writes a row of `out`.
template <class T, int N>
__global__ void __launch_bounds__(kBlockThreads)
    column_sums_kernel(const T* matrix, const T* vector, int64_t rows, int64_t width, DeviceElements out) {
  struct Slot {
    Pack<T, N> pack;
    T weight;
  };
  __shared__ Floats<N> of_thread[kBlockThreads / kWarpSize][kWarpSize];
  const int64_t column = (int64_t{blockIdx.x} * kWarpSize + threadIdx.x) * N;
  Floats<N> total{};
  await_inputs();
  stream_through<Slot>(
      blockIdx.y * blockDim.y + threadIdx.y, gridDim.y * blockDim.y, column < width ? rows : 0,
      [&](Slot& slot, int64_t row) {
        slot.pack = load_pack<N>(matrix + row * width + column);
        slot.weight = vector[row];
      },
      [&](Slot& slot, int64_t) {
        const Floats<N> values = widen(slot.pack);
#pragma unroll
        for (int j = 0; j < N; ++j) total[j] = fmaf(values[j], static_cast<float>(slot.weight), total[j]);
      });
  of_thread[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y != 0 || column >= width) return;
  for (unsigned warp = 1; warp < blockDim.y; ++warp) {
    for (int j = 0; j < N; ++j) total[j] += of_thread[warp][threadIdx.x][j];
  }
  out.store(blockIdx.y * width + column, total);
}

}  // namespace

void multiply_vector(Cuda cuda, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out,
                     const Tensor& bias) {
  constexpr int kWarps = kBlockThreads / kWarpSize;
  const bool a_is_matrix = problem.columns == 1;
  const Tensor& vector = a_is_matrix ? b : a;
  const bool by_rows = out.numel() == 1 || (a_is_matrix ? !problem.transpose_a : problem.transpose_b);
  const int64_t rows = by_rows ? out.numel() : problem.inner;
  const int64_t width = by_rows ? problem.inner : out.numel();
  const Tensor matrix = (a_is_matrix ? a : b).alias({rows, width});
  const int64_t full_wave = cuda_context().sm_count * 8;

  with_channel_packs(matrix, [&]<class T, int N>(T, Int<N>) {
    if (by_rows) {
      const bool long_rows = width >= kBlockThreads * N * (rows < full_wave * kWarps ? 1 : kDepth);
      const Grid grid = long_rows ? Grid{static_cast<unsigned>(rows)}
                                  : Grid{static_cast<unsigned>(ceil_div(rows, kWarps)), dim3(kWarpSize, kWarps)};
      return launch(row_dots_kernel<T, N>, grid, matrix.data<T>(), vector.data<T>(), rows, width, data_or_null<T>(bias),
                    a_is_matrix ? 0 : 1, out.data<T>());
    }
    const int64_t across = ceil_div(width, kWarpSize * N);
    const int64_t slices = std::min(ceil_div(2 * full_wave, across), ceil_div(rows, kWarps * kDepth * 2));
    const Tensor partial = slices == 1 ? out : Tensor::empty({slices, width}, DType::kFloat32, out.device());
    launch(column_sums_kernel<T, N>, {dim3(across, slices), dim3(kWarpSize, kWarps)}, matrix.data<T>(),
           vector.data<T>(), rows, width, DeviceElements(partial));
    if (slices > 1) sum_rows(cuda, partial, out);
  });
}

}  // namespace mezzo
