#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Zeroes each element with that probability, and scales the rest up to make good. A dropped inf or NaN gives NaN.
// The mask is the same on every device, and fresh at each replay of a captured step.
Tensor dropout(const Tensor& input, float probability);

// The same for whole samples, along the first axis: stochastic depth, for a residual branch.
Tensor drop_path(const Tensor& input, float probability);

}  // namespace mezzo
