#include <algorithm>
#include <unsupported/Eigen/SpecialFunctions>

#include "mezzo/framework/kernels/vectors.h"

namespace mezzo {
namespace {

constexpr size_t kLanes = 16;
using Lanes = Eigen::Array<float, kLanes, 1>;

Lanes logistic(const Lanes& x) { return 1 / (1 + (-x).exp()); }
Lanes normal_cdf(const Lanes& x) { return (-x / kRootOfTwo).erfc() / 2; }

bool is_smooth(Op op) {
  return op == Op::kGelu || op == Op::kGeluTanh || op == Op::kSilu || op == Op::kSigmoid || op == Op::kExp;
}

Lanes smooth_value(Op op, const Lanes& a) {
  switch (op) {
    case Op::kGelu:
      return a * normal_cdf(a);
    case Op::kGeluTanh:
      return a * logistic(a * (kGeluLinear + kGeluCubic * a * a));
    case Op::kSilu:
      return a * logistic(a);
    case Op::kSigmoid:
      return logistic(a);
    default:
      return a.exp();
  }
}

Lanes smooth_gradient(Op op, const Lanes& a, const Lanes& dy) {
  switch (op) {
    case Op::kGelu:
      return dy * (normal_cdf(a) + a * kNormalPeak * (-a * a / 2).exp());
    case Op::kGeluTanh: {
      const Lanes x = a.max<Eigen::PropagateNaN>(-kGeluFlat).min<Eigen::PropagateNaN>(kGeluFlat);
      const Lanes inner = x * (kGeluLinear + kGeluCubic * x * x);
      return dy * (logistic(inner) * (1 + x * logistic(-inner) * (kGeluLinear + 3 * kGeluCubic * x * x)));
    }
    case Op::kSilu:
      return dy * logistic(a) * (1 + a * logistic(-a));
    case Op::kSigmoid:
      return dy * logistic(a) * logistic(-a);
    default:
      return dy * a.exp();
  }
}

// One copy of the code serves whole vectors and the padded last one, so the compiler cannot round them differently.
[[gnu::noinline, gnu::flatten]] void apply_smooth(const MapRule& rule, const float* a, float* third) {
  const Lanes x = Lanes::Map(a);
  Lanes::Map(third) =
      rule.result == MapResult::kValue ? smooth_value(rule.op, x) : smooth_gradient(rule.op, x, Lanes::Map(third));
}

// Once the op is a constant, the compiler makes vectors of these by itself.
template <Op kOp>
[[gnu::flatten]] void apply_plain(const MapRule& rule, const float* a, const float* b, std::span<float> third) {
  const auto apply = [&](const MapRule known) {
    for (size_t i = 0; i < third.size(); ++i) third[i] = known.at(a[i], b[i], third[i]);
  };
  if (rule.result == MapResult::kValue) apply({kOp, MapResult::kValue});
  if (rule.result == MapResult::kGradientOfA) apply({.op = kOp, .result = MapResult::kGradientOfA, .c = rule.c});
  if (rule.result == MapResult::kGradientOfB) apply({kOp, MapResult::kGradientOfB});
}

template <Op... kOps>
bool apply_if_among(const MapRule& rule, const float* a, const float* b, std::span<float> third) {
  return ((rule.op == kOps && (apply_plain<kOps>(rule, a, b, third), true)) || ...);
}

}  // namespace

void apply_in_vectors(const MapRule& rule, std::span<const float> a, std::span<const float> b, std::span<float> third) {
  using enum Op;
  if (is_smooth(rule.op)) {
    const size_t whole = third.size() / kLanes * kLanes;
    for (size_t i = 0; i < whole; i += kLanes) apply_smooth(rule, &a[i], &third[i]);
    if (whole == third.size()) return;
    float last[2][kLanes] = {};
    std::ranges::copy(a.subspan(whole), last[0]);
    std::ranges::copy(third.subspan(whole), last[1]);
    apply_smooth(rule, last[0], last[1]);
    std::copy_n(last[1], third.size() - whole, &third[whole]);
  } else if (!apply_if_among<kAdd, kSubtract, kMultiply, kScale, kDivide, kRelu, kRelu6, kHardSwish, kHardSigmoid>(
                 rule, a.data(), b.data(), third)) {
    for (size_t i = 0; i < third.size(); ++i) third[i] = rule.at(a[i], b[i], third[i]);
  }
}

}  // namespace mezzo
