#pragma once

#include <optional>
#include <utility>

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// These take tensors of any type. Indices are integers, and negative ones count from the end. The device cannot throw,
// so one that is out of range counts as an overflow, and picks NaN or 0.

// From `first` up to `end`. With the default type it is int64 if all three are whole, and else FP32.
Tensor arange(double first, double end, double step = 1, Device device = {}, std::optional<DType> dtype = {});

// The axes of `indices` take the place of `axis`.
Tensor index_select(const Tensor& x, int axis, const Tensor& indices);
// Each element has an index of its own along the axis. `indices` has x's rank, and is no larger along the others.
Tensor gather(const Tensor& x, int axis, const Tensor& indices);

// x, with `values` written or added where gather() would read. Of several writes to one place, the last stays.
Tensor scatter(const Tensor& x, int axis, const Tensor& indices, const Tensor& values);
Tensor scatter_add(const Tensor& x, int axis, const Tensor& indices, const Tensor& values);
// x after x[indices[0], indices[1], ...] = values. The indices broadcast together, and so do the values.
Tensor index_put(const Tensor& x, const std::vector<Tensor>& indices, const Tensor& values, bool accumulate = false);

struct Sorted {
  Tensor values;
  Tensor indices;  // int64
};

// Equal values keep their order, and NaN counts as the largest.
Sorted sort(const Tensor& x, int axis = -1, bool descending = false);
Sorted topk(const Tensor& x, int64_t count, int axis = -1, bool largest = true);

}  // namespace mezzo
