#pragma once

#include "mezzo/ops/matmul/task.h"

namespace mezzo {

// From compute capability 8.0, for a layer of 8 or 16 inputs.
bool has_narrow_layer_kernel(Cuda, const LinearGradientsCall& call);
std::pair<Tensor, Tensor> narrow_layer_gradients(Cuda, const LinearGradientsCall& call);

}  // namespace mezzo
