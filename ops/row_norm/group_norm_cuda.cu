#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/row_norm/group_kernels.h"

namespace mezzo {
namespace {

// A block takes a group, and calls work(offset, channel) for this thread's elements of it.
template <class Work>
__device__ void along_group(const GroupShape& shape, Work work) {
  for (int64_t i = threadIdx.x; i < shape.size; i += blockDim.x)
    work(shape.offset_of(blockIdx.x, i), shape.channel_of(blockIdx.x, i));
}

__device__ float value_or(const float* vector, int64_t channel, float otherwise) {
  return vector != nullptr ? vector[channel] : otherwise;
}

__global__ void normalize_groups_kernel(GroupShape shape, RowNormRule rule, DeviceElements x, const float* weight,
                                        const float* bias, RowScale* scales, DeviceElements out) {
  await_inputs();
  const RowScale scale = rule.measure(x.get(shape.offset_of(blockIdx.x, 0)), [&](auto term) {
    float total = 0;
    along_group(shape, [&](int64_t offset, int64_t) { total += term(x.get(offset)); });
    return block_reduce(total);
  });
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;
  along_group(shape, [&](int64_t offset, int64_t channel) {
    out.set(offset, scale.normalized(x.get(offset)) * value_or(weight, channel, 1) + value_or(bias, channel, 0));
  });
}

__global__ void group_gradient_kernel(GroupShape shape, RowNormRule rule, DeviceElements x, const float* weight,
                                      const RowScale* scales, DeviceElements dy, DeviceElements dx, float* products) {
  await_inputs();
  const RowScale scale = scales[blockIdx.x];
  float sum = 0;
  float sum_of_products = 0;
  along_group(shape, [&](int64_t offset, int64_t channel) {
    const float product = dy.get(offset) * scale.normalized(x.get(offset));
    if (products != nullptr) products[offset] = product;
    sum += dy.get(offset) * value_or(weight, channel, 1);
    sum_of_products += product * value_or(weight, channel, 1);
  });
  sum = block_reduce(sum);
  sum_of_products = block_reduce(sum_of_products);
  along_group(shape, [&](int64_t offset, int64_t channel) {
    const float g = dy.get(offset) * value_or(weight, channel, 1);
    dx.set(offset, rule.input_gradient(scale, x.get(offset), g, sum, sum_of_products));
  });
}

Grid grid_for_groups(const GroupShape& shape) {
  return {static_cast<unsigned>(shape.count),
          static_cast<unsigned>(std::min<int64_t>(round_up(shape.size, kWarpSize), kBlockThreads))};
}

}  // namespace

void normalize_groups(Cuda, const GroupNormTask& task, const Tensor& bias, const Tensor& out) {
  launch(normalize_groups_kernel, grid_for_groups(task.shape), task.shape, task.rule, DeviceElements(task.x),
         data_or_null<float>(task.weight), data_or_null<float>(bias), task.scales.data<RowScale>(),
         DeviceElements(out));
}

void group_norm_gradient(Cuda, const GroupNormTask& task, const Tensor& dy, const Tensor& dx, const Tensor& products) {
  launch(group_gradient_kernel, grid_for_groups(task.shape), task.shape, task.rule, DeviceElements(task.x),
         data_or_null<float>(task.weight), task.scales.data<RowScale>(), DeviceElements(dy), DeviceElements(dx),
         data_or_null<float>(products));
}

}  // namespace mezzo
