// The epilogue's arithmetic on a pack, for every kernel that takes part of it in.

#pragma once

#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/runtime/overflow_flag.h"
#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/elementwise/epilogue_kernels.h"
#include "mezzo/ops/elementwise/quick_math.cuh"
#include "mezzo/ops/elementwise/rules.h"

namespace mezzo {

using Eight = Floats<kPackSize>;

// Leaves the activation in x, and returns its slope. These forms are exact enough for a result of 16 bits.
template <Op kOp>
__device__ __forceinline__ float activate_in_place(float& x) {
  const float given = x;
  if constexpr (kOp == Op::kRelu) {
    x = rectify(x);
    return given <= 0 ? 0 : 1;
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

// An EpiloguePass with no activation, or with no x none at all.
struct DeviceEpilogue {
  DeviceEpilogue(const EpiloguePass& pass, Device device)
      : x(pass.x),
        shift(pass.epilogue.shift),
        gain(pass.epilogue.gain),
        residual(pass.epilogue.residual),
        product(pass.epilogue.type_of_product),
        out(pass.out),
        may_mask(!is_unchecked(pass.epilogue.residual)),
        flag(overflow_flag(device)) {}

  struct Loaded {
    RawPack x;
    RawPack residual;
  };

  __device__ __forceinline__ void fetch(Loaded& loaded, int64_t offset) const {
    x.fetch(loaded.x, offset);
    if (residual) residual.fetch(loaded.residual, offset);
  }

  // Stores the result, and returns it.
  __device__ __forceinline__ Eight apply(const Loaded& loaded, int64_t offset, int channel) const {
    Eight values = x.unpack(loaded.x);
    const auto vector = [&](const DeviceElements& of) {
      RawPack raw;
      of.fetch(raw, channel);
      return of.unpack(raw);
    };
    if (shift) {
      const Eight shifts = vector(shift);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) values[i] += shifts[i];
      values = x.rounded(values);
    }
    if (gain) {
      const Eight gains = vector(gain);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) values[i] *= gains[i];
      values = product.rounded(values);
    }
    Eight sums = values;
    Eight addends{};
    if (residual) addends = residual.unpack(loaded.residual);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sums[i] = residual ? sums[i] + addends[i] : sums[i];
    sums = out.put(offset, sums);
    if (are_finite(sums)) return sums;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i)
      flag.raise_if(!is_finite(values[i]) || (!is_finite(sums[i]) && !(may_mask && !is_finite(addends[i]))));
    return sums;
  }

  DeviceElements x;
  DeviceElements shift;
  DeviceElements gain;
  DeviceElements residual;
  DeviceElements product;
  DeviceElements out;
  bool may_mask;
  OverflowFlag flag;
};

}  // namespace mezzo
