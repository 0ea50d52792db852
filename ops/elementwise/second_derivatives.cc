// The derivatives of rules.h once more, as ops, so that gradients() can put them on the tape.

#include "mezzo/framework/graph/light_ops.h"

#include "mezzo/ops/elementwise/calls.h"
#include "mezzo/ops/elementwise/elementwise.h"

namespace mezzo {
namespace {

// Undefined for an op that is linear by pieces.
Tensor derivative_by_first(const MapRule& rule, const Tensor& a, const Tensor& b) {
  switch (rule.op) {
    case Op::kDivide:
      return b.defined() ? pow(b, -1) : Tensor();
    case Op::kGelu:
      return (erf(a / kRootOfTwo) + 1) * 0.5F + a * exp(a * a * -0.5F) * kNormalPeak;
    case Op::kGeluTanh: {
      const Tensor x = clamp(a, -kGeluFlat, kGeluFlat);
      const Tensor gate = sigmoid(x * (x * x * kGeluCubic + kGeluLinear));
      return gate * (x * (1 - gate) * (x * x * (3 * kGeluCubic) + kGeluLinear) + 1);
    }
    case Op::kSilu:
      return sigmoid(a) * (a * sigmoid(-a) + 1);
    case Op::kSigmoid:
      return sigmoid(a) * sigmoid(-a);
    case Op::kTanh:
      return sigmoid(a * 2) * sigmoid(a * -2) * 4;
    case Op::kErf:
      return exp(-(a * a)) * (2 * kInverseRootOfPi);
    case Op::kExp:
      return exp(a);
    case Op::kLog:
      return pow(a, -1);
    case Op::kSqrt:
      return rsqrt(a) * 0.5F;
    case Op::kRsqrt:
      return rsqrt(a) / a * -0.5F;
    case Op::kPow:
      return b.defined() ? b * pow(a, b - 1) : rule.b != 0 && rule.b != 1 ? pow(a, rule.b - 1) * rule.b : Tensor();
    case Op::kMse:
      return (a - b) * 2;
    case Op::kBinaryCrossEntropy:
      return sigmoid(a) - b;
    case Op::kHardSwish:
      return hard_sigmoid(a) + a * (abs(a) < 3) / 6;
    case Op::kSin:
      return cos(a);
    case Op::kCos:
      return -sin(a);
    case Op::kSoftplus:
      return sigmoid(a);
    case Op::kElu:
      return where(a > 0, a * 0 + 1, exp(clamp(a, -INFINITY, 0)) * rule.b);
    default:
      return {};
  }
}

Tensor derivative_by_second(Op op, const Tensor& a, const Tensor& b) {
  switch (op) {
    case Op::kDivide:
      return -(a / b / b);
    case Op::kPow:
      return pow(a, b) * log(a);
    case Op::kMse:
      return (b - a) * 2;
    case Op::kBinaryCrossEntropy:
      return -a;
    default:
      return {};
  }
}

}  // namespace

Tensor recorded_gradient(const MapRule& rule, size_t which, const Tensor& a, const Tensor& b, const Tensor& dy) {
  if (rule.op == Op::kAdd || rule.op == Op::kSubtract) return rule.op == Op::kSubtract && which == 1 ? -dy : dy;
  if (rule.op == Op::kMultiply) return dy * (which == 0 ? b : a);
  const auto wide = [](const Tensor& x) { return x.defined() ? cast(x, DType::kFloat32) : x; };
  const Tensor smooth =
      which == 0 ? derivative_by_first(rule, wide(a), wide(b)) : derivative_by_second(rule.op, wide(a), wide(b));
  if (smooth.defined()) return dy * smooth;
  const MapRule own{rule.op, which == 0 ? MapResult::kGradientOfA : MapResult::kGradientOfB, rule.b, rule.c};
  return dy * pointwise({own}, {a, b, Tensor::full({}, 1, DType::kFloat32, dy.device())}, dy.shape(), DType::kFloat32);
}

}  // namespace mezzo
