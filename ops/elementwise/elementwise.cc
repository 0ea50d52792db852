#include "mezzo/ops/elementwise/elementwise.h"
#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/by_products.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/graph/light_ops.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/framework/graph/recompute.h"
#include "mezzo/framework/graph/sums.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/elementwise/calls.h"
#include "mezzo/ops/elementwise/integer.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

// Its derivative shows in its output, which the next op keeps anyway.
bool keeps_output(const MapRule& rule) { return rule.op == Op::kRelu || (rule.op == Op::kLeakyRelu && rule.b >= 0); }

// Only what the wanted gradients read.
std::array<Tensor, 2> kept_for_backward(const MapRule& rule, const Tensor& a, const Tensor& b, const Tensor& condition,
                                        const Tensor& y) {
  const Op op = rule.op;
  if (op == Op::kAdd || op == Op::kSubtract || op == Op::kScale) return {};
  if (keeps_output(rule) || op == Op::kWhere) return {op == Op::kWhere ? condition : y};
  const bool keeps_a = (op != Op::kMultiply && op != Op::kDivide) || is_recording(b);
  const bool keeps_b = b.defined() && (op != Op::kMultiply || is_recording(a));
  return {keeps_a ? a.detach() : Tensor(), keeps_b ? b.detach() : Tensor()};
}

// Then its gradient is a part of a larger one, whose pass cannot write the result again.
bool reads_a_part(const GraphNode& node) {
  return std::ranges::any_of(node.operands,
                             [&](const Tensor& x) { return light_node_of(x) && view_of(x).base.numel() > x.numel(); });
}

// A cast lets a number that is too low become -inf, as masks do. Its reader shows whether it was one.
void check_unless_it_takes_masks(Op op, const Tensor& x) {
  using enum Op;
  if (!x.defined() || !x.impl().storage->narrowed_from.defined() ||
      std::ranges::count(std::array{kAdd, kSubtract, kWhere, kMaximum, kMinimum, kClamp, kCompare, kExp, kScale}, op) >
          0)
    return;
  pending_cast(x.impl().storage->narrowed_from, x.dtype(), MapWatch());
}

// The kernels widen an operand as they read it.
Tensor operand_for(const Tensor& x, DType dtype) {
  return dtype == DType::kFloat32 && execution().fuse ? x : cast(x, dtype);
}

struct PointwiseBackward {
  struct Operand {
    Shape shape;
    DType dtype = DType::kFloat32;
  };

  void operator()(Gradients& gradients) const {
    const Tensor& dy = gradients.of_output();
    if (gradients.start_recording()) {
      const bool keeps_inputs = !keeps_output(rule) && rule.op != Op::kWhere;
      const Tensor a = keeps_inputs ? gradients.input(0, kept[0]) : kept[0];
      for (const size_t i : {0, 1}) {
        if (gradients.wanted(i))
          gradients.set(i, recorded_sum_to_shape(recorded_gradient(rule, i, a, gradients.input(1, kept[1]), dy),
                                                 operands[i].shape));
      }
      return;
    }
    // A leaf adds up in FP32, so its gradient is not narrowed.
    const auto type_of = [&](size_t i) { return gradients.is_leaf(i) ? dtype : operands[i].dtype; };
    const bool wants_both = gradients.wanted(0) && gradients.wanted(1);
    for (size_t i = 0; i < 2 && wants_both && rule.op == Op::kMultiply; ++i) {
      const Tensor& scale = kept[1 - i];
      const std::optional<ThroughScale> through = fused(ScaleGradientCall{dy, kept[i], scale, type_of(i)});
      if (!through) continue;
      gradients.set(i, with_sums(through->dx, through->sums));
      return gradients.set(1 - i, totals_of({through->sums.parts, through->sums.term + 1}, scale.shape()));
    }
    if (Tensor dx = fused(ActivationGradientCall{{rule.op, kept[0], dy}}); dx.defined()) return gradients.set(0, dx);
    for (const size_t i : {0, 1}) {
      if (gradients.wanted(i)) gradients.set(i, gradient_of(i, dy, type_of(i)));
    }
  }

  Tensor gradient_of(size_t i, const Tensor& dy, DType type) const {
    const Shape& shape = operands[i].shape;
    const bool repeats = shape != dy.shape();
    if (rule.op == Op::kAdd || (rule.op == Op::kSubtract && i == 0)) return repeats ? summed(dy, shape) : dy;
    const MapRule own{rule.op, i == 0 ? MapResult::kGradientOfA : MapResult::kGradientOfB, rule.b, rule.c};
    const Tensor terms = pointwise({own}, {kept[0], kept[1], dy}, dy.shape(), repeats ? DType::kFloat32 : type);
    return repeats ? summed(terms, shape) : terms;
  }

  MapRule rule;
  std::array<Tensor, 2> kept;
  std::array<Operand, 2> operands;
  DType dtype;
};

// Beside floating point it is FP32, so that it is compared as it was given.
Tensor scalar_beside(const Tensor& x, float value) {
  const bool is_whole = !is_floating(x.dtype()) && std::trunc(value) == value && std::abs(value) < 0x1p63F;
  return Tensor::full({}, value, is_whole ? DType::kInt64 : DType::kFloat32, x.device());
}

// Undefined where the result is floating-point.
Tensor integer_result(const MapRule& rule, const Tensor& a, Tensor b, const Tensor& condition) {
  using enum IntegerOp;
  static const std::map<Op, IntegerOp> kOps = {
      {Op::kAdd, kAdd},         {Op::kSubtract, kSubtract}, {Op::kMultiply, kMultiply},
      {Op::kScale, kMultiply},  {Op::kPow, kPow},           {Op::kMaximum, kMaximum},
      {Op::kMinimum, kMinimum}, {Op::kWhere, kWhere},       {Op::kRelu, kMaximum}};
  if (is_floating(a.dtype())) return {};
  if (rule.op == Op::kFloor || rule.op == Op::kRound) return a;
  if (rule.op == Op::kAbs) return a.dtype() == DType::kUInt8 ? a : maximum(a, -a);
  if (rule.op == Op::kClamp) {
    const Tensor above = std::isinf(rule.b) ? a : maximum(a, scalar_beside(a, rule.b));
    return std::isinf(rule.c) ? above : minimum(above, scalar_beside(a, rule.c));
  }
  if (!kOps.contains(rule.op) && rule.op != Op::kCompare) return {};
  if (!b.defined()) b = scalar_beside(a, rule.b);
  if (is_floating(b.dtype())) return {};
  return apply_to_integers(
      rule.op == Op::kCompare ? std::array{kLess, kLessOrEqual, kEqual}[static_cast<int>(rule.c)] : kOps.at(rule.op), a,
      b, condition);
}

Tensor apply_rule(const MapRule& rule, const Tensor& first, const Tensor& second = {}, const Tensor& condition = {}) {
  if (!is_floating(first.dtype()) || (second.defined() && !is_floating(second.dtype()))) {
    if (Tensor result = integer_result(rule, first, second, condition); result.defined()) return result;
    const DType common =
        second.defined() && rule.op != Op::kCompare ? common_type(first.dtype(), second.dtype()) : DType::kFloat32;
    const auto as_float = [&](const Tensor& x) {
      return !x.defined() || is_floating(x.dtype()) ? x : cast(x, is_half(common) ? common : DType::kFloat32);
    };
    return apply_rule(rule, as_float(first), as_float(second), condition);
  }
  if (is_graph_read())
    return as_node({name_of(rule.op), {first, second, condition}, {{"b", rule.b}, {"c", rule.c}}},
                   [&] { return apply_rule(rule, first, second, condition); });
  const Op op = rule.op;
  const OpTypes types = second.defined() ? types_for(op, {first, second}) : types_for(op, {first});
  const Shape shape = result_shape(name_of(op), result_shape(name_of(op), first.shape(), second), condition);
  if (std::ranges::count(shape, 0) > 0) return record_constant(name_of(op), shape, types.output, {first, second});
  for (const Tensor& operand : {first, second}) check_unless_it_takes_masks(op, operand);
  Tensor a = operand_for(first, types.input);
  Tensor b = second.defined() ? operand_for(second, types.input) : second;
  name_work(name_of(op));
  if (Tensor result = fused(PointwiseCall{rule, a, b, types}); result.defined()) return result;
  a = fitted(a, shape);
  if (b.defined()) b = fitted(b, shape);
  check_if_unchecked(condition);
  // Only floating point repeats without a copy.
  const Tensor third = !condition.defined()             ? condition
                       : is_floating(condition.dtype()) ? fitted(condition.detach(), shape)
                                                        : fitted(converted(condition, DType::kFloat32), shape);
  name_work(name_of(op));

  const Tensor y = pointwise({rule, watch_for(rule, a, b)}, {a, b, third}, shape, types.output);
  const std::shared_ptr<const GraphNode> node = node_of(y);
  settled(y, {a, b, third});
  PointwiseBackward backward{rule, kept_for_backward(rule, a, b, third, y), {{{a.shape(), a.dtype()}}}, types.input};
  if (b.defined()) backward.operands[1] = {b.shape(), b.dtype()};
  if (is_recording(a) || is_recording(b)) {
    std::ranges::for_each(backward.kept, expect_reuse);
    const bool keeps_inputs = !keeps_output(rule) && op != Op::kWhere && backward.kept[0].defined() &&
                              backward.kept[1].defined() == b.defined();
    // The backward pass of two operands is bound by memory, so one more write shows, and must save more.
    const bool is_large = !b.defined() || y.numel() >= 2 * execution().recompute_from;
    if (node && keeps_inputs && is_half(y.dtype()) && is_large && !reads_a_part(*node)) allow_recomputation(y, node);
  }
  return record(name_of(op), OverflowCheck::kWatches, y, {a, b}, std::move(backward));
}

Tensor apply(Op op, const Tensor& x, float b = 0, float c = 0) { return apply_rule({op, MapResult::kValue, b, c}, x); }

Tensor apply_to_both(Op op, const Tensor& a, const Tensor& b) {
  require(b.defined(), "{}: an undefined tensor was used", name_of(op));
  return apply_rule({op}, a, b);
}

Tensor compare(const Tensor& a, const Tensor& b, Relation relation) {
  require(b.defined(), "compare: an undefined tensor was used");
  const NoGrad no_grad;
  return apply_rule({.op = Op::kCompare, .c = static_cast<float>(relation)}, a, b);
}

Tensor mean_loss(Op op, const Tensor& outputs, const Tensor& targets) {
  require(outputs.shape() == targets.shape(), "{}: the outputs have shape {}, and the targets {}", name_of(op),
          outputs.shape(), targets.shape());
  return mean(apply_to_both(op, outputs, targets));
}

}  // namespace

Tensor fitted(const Tensor& operand, const Shape& shape) {
  const Shape& own = operand.shape();
  const auto first = std::ranges::find_if(own, [](int64_t size) { return size != 1; });
  return std::equal(first, own.end(), shape.end() - (own.end() - first)) ? operand : expand(operand, shape);
}

Shape result_shape(std::string_view op, Shape shape, const Tensor& other) {
  if (!other.defined()) return shape;
  const std::optional<Shape> both = broadcast_shape(shape, other.shape());
  require(both.has_value(), "{}: shapes {} and {} do not match; from the end, their sizes must be equal or 1", op,
          shape, other.shape());
  return *both;
}

Tensor activation_by_op(Op activation, const Tensor& x) { return apply(activation, x); }

MapWatch watch_for(const MapRule& rule, const Tensor& a, const Tensor& b) {
  const bool adds = (rule.op == Op::kAdd || rule.op == Op::kSubtract) && b.defined();
  const bool scales_hugely = rule.op == Op::kScale && std::abs(rule.b) >= -MapWatch::kLowest;
  return {is_unchecked(a), is_unchecked(b),
          !is_learned(a) && !is_learned(b) && (adds || scales_hugely || rule.op == Op::kLog), adds && !is_learned(a),
          !adds || is_learned(b) ? 0.0F
          : rule.op == Op::kAdd  ? 1.0F
                                 : -1.0F};
}

Tensor operator+(const Tensor& a, const Tensor& b) { return apply_to_both(Op::kAdd, a, b); }
Tensor operator-(const Tensor& a, const Tensor& b) { return apply_to_both(Op::kSubtract, a, b); }
Tensor operator*(const Tensor& a, const Tensor& b) { return apply_to_both(Op::kMultiply, a, b); }
Tensor operator/(const Tensor& a, const Tensor& b) { return apply_to_both(Op::kDivide, a, b); }

Tensor operator+(const Tensor& x, float constant) { return apply(Op::kAdd, x, constant); }
Tensor operator*(const Tensor& x, float constant) { return apply(Op::kScale, x, constant); }
Tensor operator/(const Tensor& x, float constant) { return apply(Op::kDivide, x, constant); }

Tensor relu(const Tensor& x) { return apply(Op::kRelu, x); }
Tensor gelu(const Tensor& x) { return apply(Op::kGelu, x); }
Tensor silu(const Tensor& x) { return apply(Op::kSilu, x); }
Tensor sigmoid(const Tensor& x) { return apply(Op::kSigmoid, x); }
Tensor tanh(const Tensor& x) { return apply(Op::kTanh, x); }
Tensor exp(const Tensor& x) { return apply(Op::kExp, x); }
Tensor log(const Tensor& x) { return apply(Op::kLog, x); }

Tensor sqrt(const Tensor& x) { return apply(Op::kSqrt, x); }
Tensor rsqrt(const Tensor& x) { return apply(Op::kRsqrt, x); }
Tensor abs(const Tensor& x) { return apply(Op::kAbs, x); }
Tensor pow(const Tensor& x, float exponent) { return apply(Op::kPow, x, exponent); }
Tensor pow(const Tensor& x, const Tensor& exponents) { return apply_to_both(Op::kPow, x, exponents); }

Tensor clamp(const Tensor& x, float low, float high) {
  require(low <= high, "clamp: the limits {} and {} are not in order", low, high);
  return apply(Op::kClamp, x, low, high);
}
Tensor maximum(const Tensor& a, const Tensor& b) { return apply_to_both(Op::kMaximum, a, b); }
Tensor minimum(const Tensor& a, const Tensor& b) { return apply_to_both(Op::kMinimum, a, b); }

Tensor operator<(const Tensor& a, const Tensor& b) { return compare(a, b, Relation::kLess); }
Tensor operator<=(const Tensor& a, const Tensor& b) { return compare(a, b, Relation::kLessOrEqual); }
Tensor is_equal(const Tensor& a, const Tensor& b) { return compare(a, b, Relation::kEqual); }
Tensor operator<(const Tensor& x, float limit) { return x < scalar_beside(x, limit); }
Tensor operator<=(const Tensor& x, float limit) { return x <= scalar_beside(x, limit); }
Tensor operator>(const Tensor& x, float limit) { return scalar_beside(x, limit) < x; }
Tensor operator>=(const Tensor& x, float limit) { return scalar_beside(x, limit) <= x; }

Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b) {
  require(b.defined(), "where: an undefined tensor was used");
  require(condition.device() == a.device(), "where: the condition is on {} and the values on {}",
          condition.device().name(), a.device().name());
  return apply_rule({Op::kWhere}, a, b, condition);
}
// The constant takes the tensor's type, as in PyTorch.
Tensor where(const Tensor& condition, const Tensor& a, float b) {
  if (!is_floating(a.dtype())) return where(condition, a, scalar_beside(a, b));
  const Tensor constant = cast(scalar_beside(a, b), a.dtype());
  if (b == -INFINITY) attach(constant, MinusInfinity{});
  return where(condition, a, constant);
}

Tensor erf(const Tensor& x) { return apply(Op::kErf, x); }
Tensor sin(const Tensor& x) { return apply(Op::kSin, x); }
Tensor cos(const Tensor& x) { return apply(Op::kCos, x); }
Tensor floor(const Tensor& x) { return apply(Op::kFloor, x); }
Tensor round(const Tensor& x) { return apply(Op::kRound, x); }
Tensor softplus(const Tensor& x) { return apply(Op::kSoftplus, x); }
Tensor elu(const Tensor& x, float alpha) { return apply(Op::kElu, x, alpha); }
Tensor prelu(const Tensor& x, const Tensor& slopes) { return where(x > 0, x, x * cast(slopes, x.dtype())); }
Tensor gelu_tanh(const Tensor& x) { return apply(Op::kGeluTanh, x); }
Tensor relu6(const Tensor& x) { return apply(Op::kRelu6, x); }
Tensor leaky_relu(const Tensor& x, float slope) { return apply(Op::kLeakyRelu, x, slope); }
Tensor hard_swish(const Tensor& x) { return apply(Op::kHardSwish, x); }
Tensor hard_sigmoid(const Tensor& x) { return apply(Op::kHardSigmoid, x); }

Tensor mse_loss(const Tensor& outputs, const Tensor& targets) { return mean_loss(Op::kMse, outputs, targets); }
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets) {
  return mean_loss(Op::kBinaryCrossEntropy, logits, targets);
}

}  // namespace mezzo
