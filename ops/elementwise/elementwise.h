#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Shapes broadcast as NumPy's do, and types as PyTorch's. So integers give integers, with a whole constant too, but
// their quotient is FP32.
Tensor operator+(const Tensor& a, const Tensor& b);
Tensor operator-(const Tensor& a, const Tensor& b);
Tensor operator*(const Tensor& a, const Tensor& b);
Tensor operator/(const Tensor& a, const Tensor& b);

// These round the quotient down, down and towards 0.
Tensor floor_divide(const Tensor& a, const Tensor& b);
Tensor remainder(const Tensor& a, const Tensor& b);
Tensor fmod(const Tensor& a, const Tensor& b);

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
// GPT-2's form.
Tensor gelu_tanh(const Tensor& x);
Tensor relu6(const Tensor& x);
Tensor leaky_relu(const Tensor& x, float slope = 0.01F);
Tensor hard_swish(const Tensor& x);
Tensor hard_sigmoid(const Tensor& x);
Tensor silu(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor abs(const Tensor& x);
Tensor erf(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor floor(const Tensor& x);
// To the nearest even number where two are as near.
Tensor round(const Tensor& x);
Tensor softplus(const Tensor& x);
Tensor elu(const Tensor& x, float alpha = 1);
// One slope, or one for each channel.
Tensor prelu(const Tensor& x, const Tensor& slopes);
Tensor pow(const Tensor& x, float exponent);
Tensor pow(const Tensor& x, const Tensor& exponents);

// These keep NaN. A limit may be infinite.
Tensor clamp(const Tensor& x, float low, float high);
Tensor maximum(const Tensor& a, const Tensor& b);
Tensor minimum(const Tensor& a, const Tensor& b);

// 1 where it holds and else 0, with no gradient. The result is bool for integers, and else floating-point.
Tensor operator<(const Tensor& a, const Tensor& b);
Tensor operator<=(const Tensor& a, const Tensor& b);
inline Tensor operator>(const Tensor& a, const Tensor& b) { return b < a; }
inline Tensor operator>=(const Tensor& a, const Tensor& b) { return b <= a; }
Tensor is_equal(const Tensor& a, const Tensor& b);
Tensor operator<(const Tensor& x, float limit);
Tensor operator<=(const Tensor& x, float limit);
Tensor operator>(const Tensor& x, float limit);
Tensor operator>=(const Tensor& x, float limit);

// Of any type. They give bool.
Tensor logical_and(const Tensor& a, const Tensor& b);
Tensor logical_or(const Tensor& a, const Tensor& b);
Tensor logical_xor(const Tensor& a, const Tensor& b);
Tensor logical_not(const Tensor& x);

// `a` where the condition, of any type, is not 0, and else `b`.
Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b);
Tensor where(const Tensor& condition, const Tensor& a, float b);

// Means over all elements, as FP32 scalars. There is no form for probabilities, whose gradient overflows FP16.
Tensor mse_loss(const Tensor& outputs, const Tensor& targets);
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets);

}  // namespace mezzo
