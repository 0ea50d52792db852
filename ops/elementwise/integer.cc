#include "mezzo/ops/elementwise/integer.h"

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/pass.h"
#include "mezzo/ops/elementwise/calls.h"
#include "mezzo/ops/elementwise/elementwise.h"

namespace mezzo {

namespace {

bool are_integers(const Tensor& a, const Tensor& b) { return !is_floating(a.dtype()) && !is_floating(b.dtype()); }

Tensor apply_logic(IntegerOp op, const Tensor& a, const Tensor& b) {
  return apply_to_integers(op, a.to(DType::kBool), b.to(DType::kBool));
}

}  // namespace

Tensor apply_to_integers(IntegerOp op, const Tensor& a, const Tensor& b, const Tensor& condition) {
  if (is_graph_read())
    return as_node({"integer", {a, b, condition}, {{"op", static_cast<int64_t>(op)}}},
                   [&] { return apply_to_integers(op, a, b, condition); });
  require(a.device() == b.device(), "one input of integers is on {} and another on {}", a.device().name(),
          b.device().name());
  const Shape shape = result_shape("integer", result_shape("integer", a.shape(), b), condition);
  const Tensor left = fitted(a, shape);
  const Tensor right = fitted(b, shape);
  const Tensor third = condition.defined() ? fitted(condition.to(DType::kBool), shape) : left;
  name_work("integer");
  // A scalar widens nothing but bool.
  const bool keeps_type = b.rank() == 0 && a.rank() > 0 && a.dtype() != DType::kBool;
  const Tensor out = Tensor::empty(shape,
                                   op >= IntegerOp::kLess ? DType::kBool
                                   : keeps_type           ? a.dtype()
                                                          : common_type(a.dtype(), b.dtype()),
                                   a.device());
  using Operand = IntegerPass::Operand;
  run_pass(a.device(), [&] {
    return IntegerPass{op, Operand(left), Operand(right), Operand(third), AnyElements(out), out.numel()};
  });
  return record("integer", out, {a, b, third}, nullptr);
}

Tensor narrowed_ids(const Tensor& ids) { return clamp(ids, -0x1p30F, 0x1p30F).to(DType::kInt32); }

Tensor floor_divide(const Tensor& a, const Tensor& b) {
  return are_integers(a, b) ? apply_to_integers(IntegerOp::kFloorDivide, a, b) : floor(a / b);
}

Tensor remainder(const Tensor& a, const Tensor& b) {
  return are_integers(a, b) ? apply_to_integers(IntegerOp::kRemainder, a, b) : a - floor(a / b) * b;
}

Tensor fmod(const Tensor& a, const Tensor& b) {
  if (are_integers(a, b)) return apply_to_integers(IntegerOp::kFmod, a, b);
  const Tensor rest = remainder(abs(a), abs(b));
  return where(a < 0, -rest, rest);
}

Tensor logical_and(const Tensor& a, const Tensor& b) { return apply_logic(IntegerOp::kAnd, a, b); }
Tensor logical_or(const Tensor& a, const Tensor& b) { return apply_logic(IntegerOp::kOr, a, b); }
Tensor logical_xor(const Tensor& a, const Tensor& b) { return apply_logic(IntegerOp::kXor, a, b); }
Tensor logical_not(const Tensor& x) { return logical_xor(x, Tensor::full({}, 1, DType::kBool, x.device())); }

}  // namespace mezzo
