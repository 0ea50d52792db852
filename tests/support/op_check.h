#pragma once

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/reference.h"

namespace mezzo {

using Tensors = std::vector<Tensor>;
using Arrays = std::vector<reference::Array>;

struct OpCase {
  Tensors inputs;  // FP32 on the CPU
  std::function<Tensor(const Tensors&)> op;
  std::function<reference::Array(const Arrays&)> reference;
  std::vector<size_t> fp32_inputs;  // those that stay FP32 in every precision
};

// In each precision: the result against the reference, the gradients against the reference's finite differences, and
// on a GPU both against the CPU's.
void check_op(const OpCase& test, Device device);

}  // namespace mezzo
