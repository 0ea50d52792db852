// Each pointwise op's value, gradients and overflow check. The CPU, the precompiled kernels and the generated ones all
// use these, so this file includes nothing that NVRTC lacks.

#pragma once

#include "mezzo/framework/kernels/op.h"

namespace mezzo {

enum class Relation : uint8_t { kLess, kLessOrEqual, kEqual };

// The gradient where a function is flat. It is a product, so that a gradient which overflowed stays in sight.
MEZZO_PORTABLE float shut(float dy) { return dy * 0; }

// Unlike fmaxf and fminf, these keep NaN.
MEZZO_PORTABLE float larger(float a, float b) { return a > b || a != a ? a : b; }
MEZZO_PORTABLE float smaller(float a, float b) { return a < b || a != a ? a : b; }
MEZZO_PORTABLE float clamped(float x, float low, float high) { return smaller(larger(x, low), high); }

inline constexpr float kRootOfTwo = 1.41421356237F;
inline constexpr float kInverseRootOfPi = 0.56418958355F;
// GELU's tanh form is x * logistic(x * (kGeluLinear + kGeluCubic * x * x)).
inline constexpr float kGeluLinear = 2 * kRootOfTwo * kInverseRootOfPi;
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;
// It is flat beyond this, where the cube could overflow.
inline constexpr float kGeluFlat = 20;
inline constexpr float kNormalPeak = kInverseRootOfPi / kRootOfTwo;

MEZZO_PORTABLE float logistic(float x) { return 1 / (1 + expf(-x)); }
MEZZO_PORTABLE float normal_cdf(float x) { return erfcf(-x / kRootOfTwo) / 2; }

// The small powers that hand-written norms and activations take cost a fraction of powf.
MEZZO_PORTABLE float power(float a, float b) { return b == 1 ? a : b == 2 ? a * a : b == 3 ? a * a * a : powf(a, b); }

// `c` is where()'s condition, clamp()'s upper limit, or a comparison's Relation.
MEZZO_PORTABLE float value_of(Op op, float a, float b, float c) {
  switch (op) {
    case Op::kAdd:
      return a + b;
    case Op::kSubtract:
      return a - b;
    case Op::kMultiply:
    case Op::kScale:
      return a * b;
    case Op::kDivide:
      return a / b;
    case Op::kRelu:
      return rectify(a);
    case Op::kGelu:
      return a * normal_cdf(a);
    case Op::kSilu:
      return a * logistic(a);
    case Op::kSigmoid:
      return logistic(a);
    case Op::kTanh:
      return tanhf(a);
    case Op::kExp:
      return expf(a);
    case Op::kMse:
      return (a - b) * (a - b);
    case Op::kBinaryCrossEntropy:
      return rectify(a) - a * b + log1pf(expf(-fabsf(a)));
    case Op::kSqrt:
      return sqrtf(a);
    case Op::kRsqrt:
      return 1 / sqrtf(a);
    case Op::kPow:
      return power(a, b);
    case Op::kAbs:
      return fabsf(a);
    case Op::kClamp:
      return clamped(a, b, c);
    case Op::kMaximum:
      return larger(a, b);
    case Op::kMinimum:
      return smaller(a, b);
    case Op::kCompare:
      return (a < b && c != static_cast<float>(Relation::kEqual)) ||
                     (a == b && c != static_cast<float>(Relation::kLess))
                 ? 1
                 : 0;
    case Op::kWhere:
      return c != 0 ? a : b;
    case Op::kGeluTanh:
      return a * logistic(a * (kGeluLinear + kGeluCubic * a * a));
    case Op::kRelu6:
      return clamped(a, 0, 6);
    case Op::kLeakyRelu:
      return a > 0 ? a : a * b;
    case Op::kHardSwish:
      return a * (clamped(a + 3, 0, 6) / 6);
    case Op::kHardSigmoid:
      return clamped(a + 3, 0, 6) / 6;
    case Op::kErf:
      return erff(a);
    case Op::kSin:
      return sinf(a);
    case Op::kCos:
      return cosf(a);
    case Op::kFloor:
      return floorf(a);
    case Op::kRound:
      return rintf(a);
    case Op::kSoftplus:
      return rectify(a) + log1pf(expf(-fabsf(a)));
    case Op::kElu:
      return a > 0 ? a : b * expm1f(a);
    default:
      return logf(a);
  }
}

MEZZO_PORTABLE float derivative_of_gelu_tanh(float a) {
  const float x = clamped(a, -kGeluFlat, kGeluFlat);
  const float inner = x * (kGeluLinear + kGeluCubic * x * x);
  return logistic(inner) * (1 + x * logistic(-inner) * (kGeluLinear + 3 * kGeluCubic * x * x));
}

// Two that are equal share the gradient, as in PyTorch.
MEZZO_PORTABLE float share_of_larger(float a, float b) { return a == b ? 0.5F : a < b ? 0 : 1; }

// For where(), `a` is the condition.
MEZZO_PORTABLE float gradient_of_a(Op op, float a, float b, float c, float dy) {
  switch (op) {
    case Op::kAdd:
    case Op::kSubtract:
      return dy;
    case Op::kMultiply:
    case Op::kScale:
      return dy * b;
    case Op::kDivide:
      return dy / b;
    case Op::kRelu:
      return a <= 0 ? shut(dy) : dy;
    case Op::kGelu:
      return dy * (normal_cdf(a) + a * kNormalPeak * expf(-a * a / 2));
    case Op::kSilu:
      return dy * logistic(a) * (1 + a * logistic(-a));
    case Op::kSigmoid:
      return dy * logistic(a) * logistic(-a);
    case Op::kTanh:
      return dy * 4 * logistic(2 * a) * logistic(-2 * a);
    case Op::kExp:
      return dy * expf(a);
    case Op::kMse:
      return dy * 2 * (a - b);
    case Op::kBinaryCrossEntropy:
      return dy * ((1 - b) * logistic(a) - b * logistic(-a));
    case Op::kSqrt:
      return dy / (2 * sqrtf(a));
    case Op::kRsqrt:
      return -0.5F * (dy / a) / sqrtf(a);
    case Op::kPow:
      return b == 0 ? shut(dy) : dy * b * power(a, b - 1);
    case Op::kAbs:
      return a > 0 ? dy : a < 0 ? -dy : shut(dy);
    case Op::kClamp:
      return a < b || a > c ? shut(dy) : dy;
    case Op::kMaximum:
      return dy * share_of_larger(a, b);
    case Op::kMinimum:
      return dy * share_of_larger(b, a);
    case Op::kWhere:
      return a != 0 ? dy : shut(dy);
    case Op::kGeluTanh:
      return dy * derivative_of_gelu_tanh(a);
    case Op::kRelu6:
      return a <= 0 || a >= 6 ? shut(dy) : dy;
    case Op::kLeakyRelu:
      return a > 0 ? dy : dy * b;
    case Op::kHardSwish:
      return a <= -3 ? shut(dy) : a >= 3 ? dy : dy * (a / 3 + 0.5F);
    case Op::kHardSigmoid:
      return a <= -3 || a >= 3 ? shut(dy) : dy / 6;
    case Op::kErf:
      return dy * (2 * kInverseRootOfPi) * expf(-a * a);
    case Op::kSin:
      return dy * cosf(a);
    case Op::kCos:
      return -dy * sinf(a);
    case Op::kFloor:
    case Op::kRound:
      return shut(dy);
    case Op::kSoftplus:
      return dy * logistic(a);
    case Op::kElu:
      return a > 0 ? dy : dy * b * expf(a);
    default:
      return dy / a;
  }
}

MEZZO_PORTABLE float gradient_of_b(Op op, float a, float b, float dy) {
  switch (op) {
    case Op::kAdd:
      return dy;
    case Op::kSubtract:
      return -dy;
    case Op::kMultiply:
      return dy * a;
    case Op::kMse:
      return dy * 2 * (b - a);
    case Op::kBinaryCrossEntropy:
      return -dy * a;
    case Op::kPow:
      return a == 0 && b >= 0 ? shut(dy) : dy * powf(a, b) * logf(a);
    case Op::kMaximum:
      return dy * share_of_larger(b, a);
    case Op::kMinimum:
      return dy * share_of_larger(a, b);
    case Op::kWhere:
      return a != 0 ? shut(dy) : dy;
    default:
      return -(dy / b) * (a / b);  // b * b could overflow
  }
}

enum class MapResult : uint8_t { kValue, kGradientOfA, kGradientOfB };

// Tells an overflow from a mask's -inf.
struct MapWatch {
  // What masks of "the lowest number" hold in FP16. One that is added to any negative score gives -inf.
  static constexpr float kLowest = -65504;

  MEZZO_PORTABLE bool sees(float a, float b, float stored) const {
    if ((checks_a && !is_finite(a)) || (checks_b && !is_finite(b))) return true;
    if (is_finite(stored) || !is_finite(a) || !is_finite(b)) return false;
    const bool is_masked = makes_mask || (adds_mask_a && a <= kLowest) || (adds_mask_b * b <= kLowest);
    return !(is_masked && stored < 0);
  }

  bool operator==(const MapWatch&) const = default;

  // For an operand that is unchecked.
  bool checks_a = false;
  bool checks_b = false;
  // No parameter lies behind it, and it is how masks are made: a logarithm, a huge factor, or a sum of two.
  bool makes_mask = false;
  // No parameter lies behind that operand of a sum. For b it is the sign that it is added with, else 0.
  bool adds_mask_a = false;
  float adds_mask_b = 0;
};

struct MapRule {
  MEZZO_PORTABLE float at(float first, float second, float third) const {
    if (result == MapResult::kValue) return value_of(op, first, second, third);
    return result == MapResult::kGradientOfA ? gradient_of_a(op, first, second, c, third)
                                             : gradient_of_b(op, first, second, third);
  }

  bool operator==(const MapRule&) const = default;

  Op op;
  MapResult result = MapResult::kValue;
  // These stand in for operands that are undefined.
  float b = 0;
  float c = 0;
};

// The mask is a function of the key, so backward needs nothing else kept.
struct DropRule {
  constexpr float factor(uint64_t key, int64_t index) const {
    const uint64_t draw = run == 1 ? index : index / run;
    return factor_from(random_bits(key, draw / 4), draw % 4);
  }
  // Of the N elements from `first`, which is a multiple of N.
  template <int N>
  constexpr void factors(uint64_t key, int64_t first, float (&all)[N]) const {
    for (int i = 0; i < N; ++i)
      all[i] =
          N % 4 == 0 && run == 1 ? factor_from(random_bits(key, (first >> 2) + i / 4), i % 4) : factor(key, first + i);
  }
  // Four draws share a hash, which would cost more than their memory traffic. Each has a quarter of it as its leading
  // bits, and another quarter only breaks ties.
  constexpr float factor_from(uint64_t bits, unsigned quarter) const {
    const auto own = static_cast<uint32_t>(bits >> 16 * quarter | bits << (64 - 16 * quarter) % 64);
    return probability < 1 && own >= static_cast<uint32_t>(probability * 0x1p32F) ? factor_if_kept() : 0;
  }
  constexpr float factor_if_kept() const { return probability < 1 ? 1 / (1 - probability) : 0; }

  float probability;
  int64_t run;  // of elements that share a draw
};

}  // namespace mezzo
