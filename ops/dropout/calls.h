#pragma once

#include "mezzo/framework/kernels/rules.h"
#include "mezzo/ops/elementwise/epilogue.h"

namespace mezzo {

Tensor drop_on_tape(Op op, const Tensor& x, const Tensor& key, DropRule rule);

// For patterns. Its result is on the tape.
struct DropPathCall {
  using Result = Tensor;

  Tensor x;
  SampleDrop drop;
};

}  // namespace mezzo
