// The activations that ride on other kernels.

#pragma once

#include "mezzo/framework/kernels/quick_math.cuh"
#include "mezzo/framework/kernels/rules.h"

namespace mezzo {

// Leaves the activation in x, and returns its derivative. These forms are exact enough for a result of 16 bits.
template <Op kOp>
__device__ __forceinline__ float activate_in_place(float& x) {
  const float given = x;
  if constexpr (kOp == Op::kRelu) {
    x = rectify(x);
    return given <= 0 ? 0 : 1;
  } else if constexpr (kOp == Op::kRelu6) {
    x = clamped(x, 0, 6);
    return given <= 0 || given >= 6 ? 0 : 1;
  } else if constexpr (kOp == Op::kHardSwish) {
    x *= __saturatef((x + 3) * (1.0F / 6));
    return given <= -3 ? 0 : given >= 3 ? 1 : fmaf(given, 1.0F / 3, 0.5F);
  } else if constexpr (kOp == Op::kSigmoid || kOp == Op::kTanh) {
    constexpr float kSteepness = kOp == Op::kTanh ? 2 : 1;
    const float small = quick_exp2(fabsf(x) * (-kSteepness * kLog2E));
    const float large = quick_inverse(1 + small);
    x = kOp == Op::kTanh ? tanhf(x) : x < 0 ? small * large : large;
    return small * large * large * (kSteepness * kSteepness);
  } else if constexpr (kOp == Op::kGelu) {
    // Abramowitz and Stegun's formula 26.2.17, whose error is below 7.5e-8.
    constexpr float kTerms[] = {1.330274429F, -1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F};
    constexpr float kLog2OfPeak = -1.3257480647F;  // of the normal density
    const float t = quick_inverse(fmaf(fabsf(x), 0.2316419F, 1));
    const float density = quick_exp2(fmaf(x * (-kLog2E / 2), x, kLog2OfPeak));
    const float series = fmaf(fmaf(fmaf(fmaf(kTerms[0], t, kTerms[1]), t, kTerms[2]), t, kTerms[3]), t, kTerms[4]);
    const float tail = series * t * density;
    const float below = x < 0 ? tail : 1 - tail;
    x *= below;
    return fmaf(given, density, below);
  } else {
    // Both are x * logistic(x * (linear + cubic * x * x)), and flat long before the square overflows.
    constexpr float kLinear = kOp == Op::kSilu ? 1 : kGeluLinear;
    constexpr float kCubic = kOp == Op::kSilu ? 0 : kGeluCubic;
    const float square = kOp == Op::kSilu ? 0 : fminf(x * x, 400);
    const float share = quick_inverse(1 + quick_exp2(x * fmaf(square, -kLog2E * kCubic, -kLog2E * kLinear)));
    x *= share;
    return fmaf(x * (1 - share), fmaf(square, 3 * kCubic, kLinear), share);
  }
}

// Calls work(function), where function(x) is activate_in_place().
template <class Work>
__device__ __forceinline__ void with_activation(Op op, Work work) {
  if (op == Op::kGelu) return work([](float& x) { return activate_in_place<Op::kGelu>(x); });
  if (op == Op::kGeluTanh) return work([](float& x) { return activate_in_place<Op::kGeluTanh>(x); });
  if (op == Op::kSilu) return work([](float& x) { return activate_in_place<Op::kSilu>(x); });
  work([](float& x) { return activate_in_place<Op::kRelu>(x); });
}

// A batch norm takes two more, which mobile networks use. Each of them all leaves 0 as it is.
template <class Work>
__device__ __forceinline__ void with_norm_activation(Op op, Work work) {
  if (op == Op::kHardSwish) return work([](float& x) { return activate_in_place<Op::kHardSwish>(x); });
  if (op == Op::kRelu6) return work([](float& x) { return activate_in_place<Op::kRelu6>(x); });
  with_activation(op, work);
}

}  // namespace mezzo
