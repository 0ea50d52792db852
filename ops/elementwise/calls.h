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

// The kernels repeat an operand that is the end of the result's shape. This expands any other.
Tensor fitted(const Tensor& operand, const Shape& shape);
// `other` may be undefined.
Shape result_shape(std::string_view op, Shape shape, const Tensor& other);

// A by-product of the constant that where() fills in, if that is -inf.
struct MinusInfinity {};

// As int32. One that does not fit stays far out of any range.
Tensor narrowed_ids(const Tensor& ids);

// The public function of that op.
Tensor activation_by_op(Op activation, const Tensor& x);
// The gradient of operand `which`, of ops on the tape. `a` and `b` are as the rule's own gradient takes them.
Tensor recorded_gradient(const MapRule& rule, size_t which, const Tensor& a, const Tensor& b, const Tensor& dy);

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
