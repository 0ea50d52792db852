#pragma once

#include <optional>

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// By NumPy's rule. Empty if the shapes do not go together.
std::optional<Shape> broadcast_shape(const Shape& a, const Shape& b);

// What x was expanded from, on the tape and in x's rank; else x. Each axis is whole or has a size of 1, except that
// `tiled` may go through its values again and again, and `interleaved` may repeat each of them in turn.
Tensor unexpanded(const Tensor& x, std::optional<int> tiled, std::optional<int> interleaved);

// The gradient of expand(): x summed, in FP32, over the axes along which `shape` was repeated.
Tensor sum_to_shape(const Tensor& x, const Shape& shape);
// The same on the tape.
Tensor recorded_sum_to_shape(const Tensor& x, const Shape& shape);

}  // namespace mezzo
