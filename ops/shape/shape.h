#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// The same elements in another shape. One size may be -1, for all that are left.
Tensor reshape(const Tensor& x, Shape shape);

}  // namespace mezzo
