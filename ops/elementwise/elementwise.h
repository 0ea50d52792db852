#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// The shapes are equal, or one is the end of the other (as a bias's is), or one tensor has a single element.
Tensor operator+(const Tensor& a, const Tensor& b);
Tensor operator-(const Tensor& a, const Tensor& b);
Tensor operator*(const Tensor& a, const Tensor& b);
Tensor operator/(const Tensor& a, const Tensor& b);

// The constant stays FP32.
Tensor operator+(const Tensor& x, float constant);
Tensor operator*(const Tensor& x, float constant);
Tensor operator/(const Tensor& x, float constant);
inline Tensor operator-(const Tensor& x, float constant) { return x + -constant; }
inline Tensor operator-(const Tensor& x) { return x * -1; }
inline Tensor operator+(float constant, const Tensor& x) { return x + constant; }
inline Tensor operator-(float constant, const Tensor& x) { return -x + constant; }
inline Tensor operator*(float constant, const Tensor& x) { return x * constant; }

Tensor relu(const Tensor& x);
// The exact form, with erf.
Tensor gelu(const Tensor& x);
Tensor silu(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);

}  // namespace mezzo
