#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// The same elements in another shape. One size may be -1, for all that are left.
Tensor reshape(const Tensor& x, Shape shape);

// Tensors are always contiguous, so these copy. A write into the result of the first four also reaches x, though a
// later write into x does not reach the result. A negative axis counts from the last.

// Axis i of the result is axis `order[i]` of x.
Tensor permute(const Tensor& x, const std::vector<int>& order);
Tensor transpose(const Tensor& x, int first, int second);
// Positions `begin` up to `end` of an axis. Negative ones count from its end.
Tensor slice(const Tensor& x, int axis, int64_t begin, int64_t end);
// One position of an axis, which is dropped.
Tensor select(const Tensor& x, int axis, int64_t position);
Tensor concatenate(const std::vector<Tensor>& parts, int axis);
// Repeats x along its axes of size 1, and along new leading ones.
Tensor expand(const Tensor& x, const Shape& shape);

}  // namespace mezzo
