#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/shape/padding.h"

namespace mezzo {
namespace {

template <int N>
__global__ void copy_rows_kernel(DeviceElements from, int64_t from_count, DeviceElements to, int64_t to_count,
                                 RowWidths widths) {
  await_inputs();
  for_each_index(to_count / N, [&](int64_t pack) {
    const int64_t row = pack * N / widths.to;
    const int64_t column = pack * N - row * widths.to;
    const int64_t source = row * widths.from + column;
    Floats<N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = source < from_count && column + i < widths.from ? from.get(source + i) : 0;
    to.store(pack * N, values);
  });
}

}  // namespace

void copy_rows(Cuda, const Tensor& from, const Tensor& to, RowWidths widths) {
  const bool packed = widths.to % 4 == 0;
  launch(packed ? copy_rows_kernel<4> : copy_rows_kernel<1>, grid_for(to.numel() / (packed ? 4 : 1)),
         DeviceElements(from), from.numel(), DeviceElements(to), to.numel(), widths);
}

}  // namespace mezzo
