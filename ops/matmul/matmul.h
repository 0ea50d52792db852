#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// [..., inner] times [inner, columns].
Tensor matmul(const Tensor& a, const Tensor& b);

// [..., in] times the transpose of `weight`, [out, in], plus an optional `bias`, [out].
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

}  // namespace mezzo
