#pragma once

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

// Tensor Cores read rows in pieces of 16 bytes, so ops pad their operands with zeros to such sizes.
inline bool wants_padding(Device device, const OpTypes& types) {
  return device.is_cuda() && (is_half(types.input) || types.tf32);
}
inline constexpr int64_t kTensorCoreMultiple = 8;

struct RowWidths {
  int64_t from;
  int64_t to;
};

// Sees x and the result as rows of those widths, and copies what they have in common; the rest is zero. Differentiable.
Tensor resize_rows(const Tensor& x, RowWidths widths, const Shape& shape, DType dtype);

// The same, for rows that are the last axis.
inline Tensor resize(const Tensor& x, const Shape& shape, DType dtype) {
  return resize_rows(x, {x.size(-1), shape.back()}, shape, dtype);
}

// The same, for each matrix of a batch.
Tensor resize_matrices(const Tensor& x, int64_t rows, int64_t columns, DType dtype);

void copy_rows(Cpu, const Tensor& from, const Tensor& to, RowWidths widths);
void copy_rows(Cuda, const Tensor& from, const Tensor& to, RowWidths widths);

}  // namespace mezzo
