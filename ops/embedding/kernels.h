#pragma once

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Rounds to the type of `out`.
void look_up(Cpu, const Tensor& ids, const Tensor& table, const Tensor& out);
void look_up(Cuda, const Tensor& ids, const Tensor& table, const Tensor& out);

// `places` gets, for each row of a table, the position of one id that names it, or -1. `new_ids` gets each id's place.
void place_rows(Cpu, const Tensor& ids, const Tensor& places, const Tensor& new_ids);
void place_rows(Cuda, const Tensor& ids, const Tensor& places, const Tensor& new_ids);

// Adds each row of dy to the row of the FP32 `totals` that its id names.
void add_by_id(Cpu, const Tensor& ids, const Tensor& dy, const Tensor& totals);
void add_by_id(Cuda, const Tensor& ids, const Tensor& dy, const Tensor& totals);

}  // namespace mezzo
