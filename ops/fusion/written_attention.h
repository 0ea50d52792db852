#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// matmul(softmax(matmul(q, transposed k) * scale + mask), v) as attention(), if that is what the two inputs of the
// second matmul are. The scale and the mask are optional, and casts may stand anywhere.
Tensor rewrite_attention(const std::vector<Tensor>& inputs);

}  // namespace mezzo
