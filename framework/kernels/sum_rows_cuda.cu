#include <bit>

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/elements.cuh"

namespace mezzo {
namespace {

// threadIdx.x picks a pack of columns, and threadIdx.y and blockIdx.y the rows. Each blockIdx.y writes a row of `out`.
// Sums are FP32 and round once, as they are stored.
template <int N>
__global__ void sum_rows_kernel(DeviceElements x, int64_t rows, int64_t width, DeviceElements out, float factor,
                                unsigned blocks_across) {
  __shared__ Floats<N> of_thread[kBlockThreads];
  const int64_t group = blockIdx.x / blocks_across;
  const int64_t column = (int64_t{blockIdx.x % blocks_across} * blockDim.x + threadIdx.x) * N;
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  Floats<N> total{};
  const auto add = [&](const Floats<N>& values) {
    for (int i = 0; i < N; ++i) total[i] += values[i];
  };
  await_inputs();
  if (column < width) {
#pragma unroll 4
    for (int64_t row = blockIdx.y * blockDim.y + threadIdx.y; row < rows; row += gridDim.y * blockDim.y) {
      add(x.load<N>((group * rows + row) * width + column));
    }
  }
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) of_thread[thread] = total;
    __syncthreads();
    if (threadIdx.y < half) add(of_thread[thread + half * blockDim.x]);
  }
  if (threadIdx.y != 0 || column >= width) return;
  for (int i = 0; i < N; ++i) total[i] *= factor;
  out.store((group * gridDim.y + blockIdx.y) * width + column, total);
}

}  // namespace

void sum_rows(Cuda cuda, const Tensor& x, const Tensor& out, float factor, int64_t groups) {
  constexpr int64_t kRowsPerThread = 32;
  const int64_t width = out.numel() / groups;
  const int64_t rows = x.numel() / out.numel();
  const int pack = width % 4 == 0 ? 4 : 1;
  // Many rows of a small result would leave few blocks a long walk each.
  const int64_t most_lanes = rows <= 64 ? 32 : rows <= 1024 && out.numel() <= 1024 ? 2 : 8;
  const auto lanes = static_cast<unsigned>(std::min<uint64_t>(std::bit_ceil<uint64_t>(width / pack), most_lanes));
  const dim3 threads(lanes, std::min<uint64_t>(kBlockThreads / lanes, std::bit_ceil<uint64_t>(rows)));
  const int64_t slices = std::min<int64_t>(ceil_div(rows, threads.y * kRowsPerThread), 1024);
  const auto blocks_across = static_cast<unsigned>(ceil_div(width / pack, lanes));
  require(groups * blocks_across < int64_t{1} << 31, "a result of {} sums is too large", out.numel());
  const Tensor partial = slices == 1 ? out : Tensor::empty({groups, slices, width}, DType::kFloat32, x.device());
  launch(pack == 4 ? sum_rows_kernel<4> : sum_rows_kernel<1>, {dim3(groups * blocks_across, slices), threads},
         DeviceElements(x), rows, width, DeviceElements(partial), slices == 1 ? factor : 1.0F, blocks_across);
  if (slices > 1) sum_rows(cuda, partial, out, factor, groups);
}

}  // namespace mezzo
