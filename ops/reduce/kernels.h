#pragma once

#include "mezzo/framework/runtime/backend.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Sees x as rows as long as `out`, and writes factor times their sum. The order of addition is fixed.
void sum_rows(Cpu, const Tensor& x, const Tensor& out, float factor = 1);
void sum_rows(Cuda, const Tensor& x, const Tensor& out, float factor = 1);

// Fills `out` with factor times a scalar.
void spread(Cpu, const Tensor& scalar, const Tensor& out, float factor);
void spread(Cuda, const Tensor& scalar, const Tensor& out, float factor);

}  // namespace mezzo
