// The pending nodes that a tuned kernel can compute as it loads or stores.

#pragma once

#include "mezzo/ops/elementwise/epilogue.h"

namespace mezzo {

// Whether that op, from x to a result of that type, is one that matmul epilogues and casts to FP8 have.
bool is_epilogue_activation(Op op, const Tensor& x, DType dtype);

// A kernel that takes one in counts every inf as an overflow. So a ReLU's x, which could be a mask, must be unchecked.
std::optional<Activation> activation_of(const Tensor& y);

std::optional<GatedUnit> gated_unit_of(const Tensor& y);

// Whether that unit is pending on y. With no `up`, it is a plain activation.
bool is_result_of(const GatedUnit& unit, const Tensor& y);

// The pending gradients of one from the same dy, and its recomputed result if that is expected.
struct GatedUnitGradients : GatedUnit {
  Tensor dy;
  Tensor of_gate;
  Tensor of_up;
  Tensor result;
};
// `wanted` must be one of the two, and both must be among `due`.
std::optional<GatedUnitGradients> gated_unit_gradients(const Tensor& wanted, const std::vector<Tensor>& due);

bool is_same(const Tensor& a, const Tensor& b);

// If y is (x + bias) * scale + residual or a part of that, with nothing else pending, and x can hold no mask.
std::optional<EpiloguePass> epilogue_of(const Tensor& y);

}  // namespace mezzo
