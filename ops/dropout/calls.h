#pragma once

#include "mezzo/ops/elementwise/epilogue.h"

namespace mezzo {

// For patterns. Its result is on the tape.
struct DropPathCall {
  using Result = Tensor;

  Tensor x;
  SampleDrop drop;
};

}  // namespace mezzo
