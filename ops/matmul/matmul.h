#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// [..., inner] times [inner, columns], or times a vector [inner]. Or batches of matrices, [..., rows, inner] times
// [..., inner, columns], whose leading axes broadcast.
Tensor matmul(const Tensor& a, const Tensor& b);

// [..., in] times the transpose of `weight`, [out, in], plus an optional `bias`, [out].
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

// Such as einsum("bhqd,bhkd->bhqk", {q, k}). It multiplies from left to right.
Tensor einsum(std::string_view equation, const std::vector<Tensor>& operands);

}  // namespace mezzo
