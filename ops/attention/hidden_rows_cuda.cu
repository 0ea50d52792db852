#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/attention/fused.h"

namespace mezzo {
namespace {

struct HiddenRows {
  int64_t sizes[4];
  int64_t strides_of_alive[3];
  int64_t strides_of_output[3];
};

__global__ void clear_rows_kernel(const __grid_constant__ HiddenRows rows, DeviceElements alive, DeviceElements output,
                                  float* statistics) {
  // The logarithm of the sum that a row's exponentials are divided by.
  constexpr float kAboveEveryScore = 1e38F;
  await_inputs();
  for_each_index(rows.sizes[0] * rows.sizes[1] * rows.sizes[2], [&](int64_t row) {
    const int64_t place[] = {row / rows.sizes[2] / rows.sizes[1], row / rows.sizes[2] % rows.sizes[1],
                             row % rows.sizes[2]};
    const auto offset = [&](const int64_t* strides) {
      return place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2];
    };
    if (alive.get(offset(rows.strides_of_alive)) != 0) return;
    statistics[row] = kAboveEveryScore;
    for (int64_t i = 0; i < rows.sizes[3]; i += kPackSize)
      output.store(offset(rows.strides_of_output) + i, Floats<kPackSize>{});
  });
}

}  // namespace

void clear_hidden_rows(Cuda, const FusedTask& task, const Tensor& alive, const FusedAttention::Result& result) {
  HiddenRows rows{};
  std::ranges::copy(task.inputs[0].shape, rows.sizes);
  for (int axis = 0; axis < 3; ++axis) {
    rows.strides_of_alive[axis] = alive.size(axis) == 1 ? 0 : strides_of(alive.shape())[axis];
    rows.strides_of_output[axis] = task.of_output.strides[axis];
  }
  launch(clear_rows_kernel, grid_for(result.statistics.numel()), rows, DeviceElements(alive),
         DeviceElements(result.output), result.statistics.data<float>());
}

}  // namespace mezzo
