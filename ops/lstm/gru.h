#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// As PyTorch's: the three gates are reset, update and new.
struct GruWeights {
  Tensor of_input;   // [3 * hidden, in]
  Tensor of_hidden;  // [3 * hidden, hidden]
  // Optional, [3 * hidden].
  Tensor input_bias;
  Tensor hidden_bias;
};

struct GruResult {
  Tensor output;  // [batch, steps, hidden]
  Tensor last;    // [batch, hidden]
};

// One layer over x, [batch, steps, in]. An undefined first state is zeros. The state is FP32.
GruResult gru(const Tensor& x, const GruWeights& weights, const Tensor& first = {});

}  // namespace mezzo
