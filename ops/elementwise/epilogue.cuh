// The epilogue's arithmetic on a pack, for every kernel that takes part of it in.

#pragma once

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/kernels/activations.cuh"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/elementwise/epilogue.h"

namespace mezzo {

using Eight = Floats<kPackSize>;

__device__ __forceinline__ Eight vector_at(const DeviceElements& of, int channel) {
  RawPack raw;
  of.fetch(raw, channel);
  return of.unpack(raw);
}

// The values of x, whose type the sum keeps.
__device__ __forceinline__ Eight shifted(const DeviceElements& x, const RawPack& raw, const DeviceElements& bias,
                                         int channel) {
  Eight values = x.unpack(raw);
  if (!bias) return values;
  const Eight shifts = vector_at(bias, channel);
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) values[i] += shifts[i];
  return x.rounded(values);
}

// An EpiloguePass, or with no x none at all.
struct DeviceEpilogue {
  DeviceEpilogue(const EpiloguePass& pass, Device device)
      : x(pass.x),
        bias(pass.epilogue.bias),
        scale(pass.epilogue.scale),
        residual(pass.epilogue.residual),
        product(pass.epilogue.type_of_product),
        out(pass.out),
        may_mask(!is_unchecked(pass.epilogue.residual)),
        flag(overflow_flag(device)) {}

  struct Loaded {
    RawPack x;
    RawPack residual;
  };

  template <bool kStreams = false>
  __device__ __forceinline__ void fetch(Loaded& loaded, int64_t offset) const {
    x.fetch<kStreams>(loaded.x, offset);
    if (residual) residual.fetch<kStreams>(loaded.residual, offset);
  }

  // Stores the result, and returns it.
  template <bool kStreams = false>
  __device__ __forceinline__ Eight apply(const Loaded& loaded, int64_t offset, int channel) const {
    Eight values = shifted(x, loaded.x, bias, channel);
    if (scale) {
      const Eight gains = vector_at(scale, channel);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) values[i] *= gains[i];
      values = product.rounded(values);
    }
    Eight sums = values;
    Eight addends{};
    if (residual) addends = residual.unpack(loaded.residual);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sums[i] = residual ? sums[i] + addends[i] : sums[i];
    sums = out.put<kStreams>(offset, sums);
    if (are_finite(sums)) return sums;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i)
      flag.raise_if(!is_finite(values[i]) || (!is_finite(sums[i]) && !(may_mask && !is_finite(addends[i]))));
    return sums;
  }

  DeviceElements x;
  DeviceElements bias;
  DeviceElements scale;
  DeviceElements residual;
  DeviceElements product;
  DeviceElements out;
  bool may_mask;
  OverflowFlag flag;
};

}  // namespace mezzo
