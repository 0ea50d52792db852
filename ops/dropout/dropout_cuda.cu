#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/dropout/kernels.h"

namespace mezzo {
namespace {

__global__ void draw_key_kernel(uint64_t seed, DrawCounter* counter, uint64_t* key) {
  await_inputs();
  *key = next_key(seed, *counter);
}

}  // namespace

void draw_key(Cuda, uint64_t seed, const Tensor& counter, const Tensor& key) {
  launch(draw_key_kernel, {1, 1}, seed, counter.data<DrawCounter>(), key.data<uint64_t>());
}

}  // namespace mezzo
