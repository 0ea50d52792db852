// The pending nodes that a tuned kernel can compute as it loads or stores.

#pragma once

#include "mezzo/ops/elementwise/epilogue.h"

namespace mezzo {

// One number for each of x's channels.
bool is_per_channel(const Tensor& vector, const Tensor& x);

// Whether that op, from x to a result of that type, is one that matmul epilogues and casts to FP8 have.
bool is_epilogue_activation(Op op, const Tensor& x, DType dtype);

// An activation of x or, with dy, its gradient.
struct Activation {
  Op op;
  Tensor x;
  Tensor dy;
};
// Not of a ReLU's value: a kernel that takes one of these in counts every inf as an overflow, a mask's too.
std::optional<Activation> activation_of(const Tensor& y);

// If y is (x + shift) * gain + residual or a part of that, with nothing else pending, and x can hold no mask.
std::optional<EpiloguePass> epilogue_of(const Tensor& y);

// A tuned kernel has computed the nodes that are pending on y, with their overflow checks.
void note_checked(const Tensor& y);

}  // namespace mezzo
