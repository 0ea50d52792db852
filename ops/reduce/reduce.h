#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Of all elements, as an FP32 scalar.
Tensor sum(const Tensor& x);
Tensor mean(const Tensor& x);

}  // namespace mezzo
