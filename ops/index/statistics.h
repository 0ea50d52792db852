#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Over several axes, which are dropped or kept with size 1.
Tensor sum_along(const Tensor& x, const std::vector<int>& axes, bool keep_axes = false);
Tensor mean_along(const Tensor& x, const std::vector<int>& axes, bool keep_axes = false);
// The first of equals takes the gradient.
Tensor max_along(const Tensor& x, const std::vector<int>& axes, bool keep_axes = false);
Tensor min_along(const Tensor& x, const std::vector<int>& axes, bool keep_axes = false);
// In FP32. It divides by the count less `correction`.
Tensor var(const Tensor& x, const std::vector<int>& axes, bool keep_axes = false, int64_t correction = 1);

}  // namespace mezzo
