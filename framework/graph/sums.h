#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Sees x as `groups` runs of rows, and gives factor times each run's FP32 sum, in that shape. What is pending on x
// shares the pass. In backward the result may be pending too.
Tensor summed(const Tensor& x, const Shape& shape, int64_t groups = 1, float factor = 1);

// As summed() over all rows, for a gradient that goes on to other ops too: the same pass stores it.
Tensor column_sums(const Tensor& dy, const Shape& shape);

// Adds up partial sums [groups, parts, ...].
Tensor totals_of(const Tensor& parts, const Shape& shape, int64_t groups = 1, float factor = 1);

// Returns dy, whose column sums then take no pass. `parts` is FP32 [..., 1, width], or undefined.
Tensor with_sums(Tensor dy, const Tensor& parts);

}  // namespace mezzo
