#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// One term of FP32 [..., terms, width], as evaluate() and tuned kernels leave them. The rest is yet to be added up.
struct PartialSums {
  Tensor parts;
  int64_t term = 0;
};

// Sees x as `groups` runs of rows, and gives factor times each run's FP32 sum, in that shape. What is pending on x
// shares the pass. The result may be pending too.
Tensor summed(const Tensor& x, const Shape& shape, int64_t groups = 1, float factor = 1);

// Likewise, of partial sums.
Tensor totals_of(const PartialSums& sums, const Shape& shape, int64_t groups = 1, float factor = 1);

// Returns dy, whose column sums then take no pass. The parts may be undefined.
Tensor with_sums(Tensor dy, const PartialSums& sums);

}  // namespace mezzo
