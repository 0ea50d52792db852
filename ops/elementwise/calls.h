#pragma once

#include "mezzo/framework/kernels/map.h"
#include "mezzo/ops/elementwise/epilogue.h"

namespace mezzo {

// What pointwise ops offer to the patterns.

// Its result is on the tape. The operands are yet to be broadcast.
struct PointwiseCall {
  using Result = Tensor;

  MapRule rule;
  Tensor a;
  Tensor b;
  OpTypes types;
};

// What counts as an overflow of that op.
MapWatch watch_for(const MapRule& rule, const Tensor& a, const Tensor& b);

// dy times the derivative at x.
struct ActivationGradientCall : Activation {
  using Result = Tensor;
};

// The gradients of x * scale, for a scale of each channel. That of x has the given type.
struct ScaleGradientCall {
  using Result = std::optional<ThroughScale>;

  Tensor dy;
  Tensor x;
  Tensor scale;
  DType dtype;
};

}  // namespace mezzo
