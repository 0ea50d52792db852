#pragma once

#include "mezzo/framework/graph/sums.h"

namespace mezzo {

// The mean of each row. It is put off only so that a pattern can see it.
struct RowMeanTask {
  Tensor compute() const { return summed(x, shape, numel_of(shape), 1 / static_cast<float>(x.size(-1))); }

  Tensor x;
  Shape shape;
};

}  // namespace mezzo
