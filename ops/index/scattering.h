#pragma once

#include "mezzo/ops/index/kernels.h"

namespace mezzo {

// scatter() and index_put(), for any way of combining. Only a write and a sum have a gradient.
Tensor scatter_with(Combining combining, const Tensor& x, int axis, const Tensor& indices, const Tensor& values);
Tensor index_put_with(Combining combining, const Tensor& x, const std::vector<Tensor>& indices, const Tensor& values);

// An int64 scalar, made on the device.
Tensor whole_number(int64_t value, Device device);

// x[indices[0], indices[1], ...].
Tensor pick_by_indices(const Tensor& x, const std::vector<Tensor>& indices);

}  // namespace mezzo
