#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Sums of integers and of bool are int64.

// Of all elements, as an FP32 scalar.
Tensor sum(const Tensor& x);
Tensor mean(const Tensor& x);

// Along one axis, in FP32. It is dropped, or kept with size 1.
Tensor sum_along(const Tensor& x, int axis, bool keep_axis = false);
Tensor mean_along(const Tensor& x, int axis, bool keep_axis = false);

// The running sums, in FP32.
Tensor cumsum(const Tensor& x, int axis);

// The largest along an axis, and its place as int32. The first of equals wins and takes the gradient, as does a NaN.
Tensor max_along(const Tensor& x, int axis, bool keep_axis = false);
Tensor argmax(const Tensor& x, int axis = -1, bool keep_axis = false);

}  // namespace mezzo
