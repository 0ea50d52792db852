#include "mezzo/framework/runtime/device/launch.cuh"
#include "mezzo/ops/dropout/weight_drop.h"

namespace mezzo {
namespace {

__global__ void drop_factors_kernel(const uint64_t* key, float probability, int64_t queries, int64_t keys,
                                    int64_t count, float* factors) {
  await_inputs();
  for_each_index(count, [&](int64_t i) {
    factors[i] = WeightDrop(*key, i / keys / queries, keys, probability).factor(i / keys % queries, i % keys);
  });
}

}  // namespace

void weight_drop_factors(Cuda, const Tensor& key, float probability, const Tensor& out) {
  launch(drop_factors_kernel, grid_for(out.numel()), key.data<uint64_t>(), probability, out.size(2), out.size(3),
         out.numel(), out.data<float>());
}

}  // namespace mezzo
