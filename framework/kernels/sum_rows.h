#pragma once

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Sees x as rows as long as `out`, and writes factor times their sum. The order of addition is fixed.
// With several groups, x and `out` are that many such problems, one after another.
void sum_rows(Cpu, const Tensor& x, const Tensor& out, float factor = 1, int64_t groups = 1);
void sum_rows(Cuda, const Tensor& x, const Tensor& out, float factor = 1, int64_t groups = 1);

}  // namespace mezzo
