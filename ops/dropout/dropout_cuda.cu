#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/dropout/kernels.h"

namespace mezzo {
namespace {

__global__ void draw_key_kernel(uint64_t seed, DrawCounter* counter, uint64_t* key) {
  await_inputs();
  *key = next_key(seed, *counter);
}

__global__ void drop_kernel(DeviceElements x, const uint64_t* key, DropRule rule, DeviceElements out, int64_t count) {
  await_inputs();
  const uint64_t bits = *key;
  for_each_pack(count, [&]<int N>(Int<N>, int64_t offset) {
    Floats<N> values = x.load<N>(offset);
    for (int i = 0; i < N; ++i) values[i] *= rule.factor(bits, offset + i);
    out.store(offset, values);
  });
}

}  // namespace

void draw_key(Cuda, uint64_t seed, const Tensor& counter, const Tensor& key) {
  launch(draw_key_kernel, {1, 1}, seed, counter.data<DrawCounter>(), key.data<uint64_t>());
}

void drop(Cuda, const Tensor& x, const Tensor& key, DropRule rule, const Tensor& out) {
  launch(drop_kernel, grid_for_packs(x.numel()), DeviceElements(x), key.data<uint64_t>(), rule, DeviceElements(out),
         x.numel());
}

}  // namespace mezzo
