#include "mezzo/framework/numerics/tally.h"
#include "mezzo/framework/tensor/elements.cuh"

namespace mezzo {
namespace {

// These atomics are on integers, so their order does not matter.
__global__ void tally_kernel(DeviceElements values, int64_t count, unsigned long long* totals) {
  __shared__ unsigned counts[kCounters];
  if (threadIdx.x < kCounters) counts[threadIdx.x] = 0;
  await_inputs();
  __syncthreads();
  float largest = 0;
  for_each_index(count, [&](int64_t i) {
    largest = fmaxf(largest, classify(values.get(i), [&](int counter) { atomicAdd(&counts[counter], 1); }));
  });
  atomicMax(&counts[kLargestBits], __float_as_uint(largest));
  __syncthreads();
  if (threadIdx.x < kLargestBits) atomicAdd(&totals[threadIdx.x], counts[threadIdx.x]);
  if (threadIdx.x == kLargestBits) atomicMax(&totals[kLargestBits], counts[kLargestBits]);
}

}  // namespace

void tally(Cuda, const Tensor& tensor, const Tensor& counters) {
  launch(tally_kernel, grid_for(ceil_div(tensor.numel(), 64)), DeviceElements(tensor), tensor.numel(),
         counters.data<unsigned long long>());
}

}  // namespace mezzo
