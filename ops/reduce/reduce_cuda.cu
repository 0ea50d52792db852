#include <bit>

#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/reduce/kernels.h"

namespace mezzo {
namespace {

// threadIdx.x picks a pack of columns, and threadIdx.y and blockIdx.y the rows. Each blockIdx.y writes a row of `out`.
// Sums are FP32 and round once, as they are stored.
template <int N>
__global__ void sum_rows_kernel(DeviceElements x, int64_t rows, int64_t width, DeviceElements out, float factor) {
  __shared__ Floats<N> of_thread[kBlockThreads];
  const int64_t column = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * N;
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  Floats<N> total{};
  const auto add = [&](const Floats<N>& values) {
    for (int i = 0; i < N; ++i) total[i] += values[i];
  };
  await_inputs();
  if (column < width) {
#pragma unroll 4
    for (int64_t row = blockIdx.y * blockDim.y + threadIdx.y; row < rows; row += gridDim.y * blockDim.y) {
      add(x.load<N>(row * width + column));
    }
  }
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) of_thread[thread] = total;
    __syncthreads();
    if (threadIdx.y < half) add(of_thread[thread + half * blockDim.x]);
  }
  if (threadIdx.y != 0 || column >= width) return;
  for (int i = 0; i < N; ++i) total[i] *= factor;
  out.store(blockIdx.y * width + column, total);
}

__global__ void spread_kernel(DeviceElements scalar, DeviceElements out, int64_t count, float factor) {
  await_inputs();
  const float value = scalar.get(0) * factor;
  for_each_index(count, [&](int64_t i) { out.set(i, value); });
}

}  // namespace

void sum_rows(Cuda cuda, const Tensor& x, const Tensor& out, float factor) {
  constexpr int64_t kRowsPerThread = 32;
  const int64_t width = out.numel();
  const int64_t rows = x.numel() / width;
  const int pack = width % 4 == 0 ? 4 : 1;
  const auto lanes =
      static_cast<unsigned>(std::min<uint64_t>(std::bit_ceil<uint64_t>(width / pack), rows > 64 ? 8 : 32));
  const dim3 threads(lanes, kBlockThreads / lanes);
  const int64_t slices = std::min<int64_t>(ceil_div(rows, threads.y * kRowsPerThread), 1024);
  const Tensor partial = slices == 1 ? out : Tensor::empty({slices, width}, DType::kFloat32, x.device());
  launch(pack == 4 ? sum_rows_kernel<4> : sum_rows_kernel<1>, {dim3(ceil_div(width / pack, lanes), slices), threads},
         DeviceElements(x), rows, width, DeviceElements(partial), slices == 1 ? factor : 1.0F);
  if (slices > 1) sum_rows(cuda, partial, out, factor);
}

void spread(Cuda, const Tensor& scalar, const Tensor& out, float factor) {
  launch(spread_kernel, grid_for(out.numel()), DeviceElements(scalar), DeviceElements(out), out.numel(), factor);
}

}  // namespace mezzo
