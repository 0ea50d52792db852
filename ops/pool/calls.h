#pragma once

#include "mezzo/ops/pool/kernels.h"

namespace mezzo {

Tensor pool_on_tape(Op op, const Tensor& input, const PoolGeometry& geometry);

// What pools offer to the patterns.

// Its result is on the tape.
struct MaxPoolCall {
  using Result = Tensor;

  Tensor x;
  PoolGeometry geometry;
};

// What the input has been sent so far, plus share * dy at each of a sample's pixels.
struct GlobalPoolGradientCall {
  using Result = Tensor;

  Tensor earlier;
  Tensor dy;
  float share;
};

}  // namespace mezzo
