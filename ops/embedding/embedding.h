#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// The rows of `table`, [count, width], that int32 or int64 `ids` name: [..., width]. An id that is no row gives NaN,
// because the device cannot throw. The gradient adds up in FP32.
Tensor embedding(const Tensor& ids, const Tensor& table);

}  // namespace mezzo
