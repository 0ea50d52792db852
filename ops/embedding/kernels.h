#pragma once

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Rounds to the type of `out`.
void look_up(Cpu, const Tensor& ids, const Tensor& table, const Tensor& out);
void look_up(Cuda, const Tensor& ids, const Tensor& table, const Tensor& out);

// Adds each row of dy to the row of the FP32 `totals` that its id names.
void add_by_id(Cpu, const Tensor& ids, const Tensor& dy, const Tensor& totals);
void add_by_id(Cuda, const Tensor& ids, const Tensor& dy, const Tensor& totals);

}  // namespace mezzo
