#include "mezzo/ops/fusion/narrow_layer.h"

#include "mezzo/ops/fusion/patterns.h"

namespace mezzo {

// A layer with very few inputs, such as LoRA's second factor, spends its backward pass reading dy twice.
LinearGradientsCall::Result gradients_in_one_pass(const LinearGradientsCall& call) {
  constexpr int64_t kLeastRows = 1024;
  constexpr int64_t kLeastOutputs = 256;
  if (!is_half(call.dy.dtype()) || call.sizes.rows < kLeastRows || call.sizes.out < kLeastOutputs ||
      execution().matmul_unit == MatmulUnit::kCudaCores)
    return std::nullopt;
  LinearGradientsCall::Result result;
  if_cuda(call.dy.device(), [&](auto cuda) {
    if (!has_narrow_layer_kernel(cuda, call)) return;
    materialize(call.x);
    const WorkScope scope(call.dy.device());
    result = narrow_layer_gradients(cuda, call);
  });
  return result;
}

}  // namespace mezzo
