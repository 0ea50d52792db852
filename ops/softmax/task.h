#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// It is put off only so that a pattern can see it.
struct SoftmaxTask {
  Tensor compute() const;

  Tensor x;
  DType dtype;
  bool logarithm;
  // A node that checks an unchecked x for an overflow, even if the result is discarded.
  Tensor guard;
};

}  // namespace mezzo
