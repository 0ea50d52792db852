// activation(gate) * up and its gradients on one pack, for every kernel that takes part of it in.

#pragma once

#include "mezzo/ops/elementwise/epilogue.cuh"

namespace mezzo {

// Rounds as if it were stored.
template <class T>
__device__ __forceinline__ Pack<T, kPackSize> times(Eight a, const Eight& b) {
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) a[i] *= b[i];
  return narrow<T>(a);
}

// An inf in x or up shows in the result, unless a ReLU hides it. So `taints` gets both x and that.
template <class T>
struct GatedPack {
  template <class Function>
  __device__ __forceinline__ GatedPack(Eight x, const Eight& up, Eight& taints, Function function) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      taints[i] = fmaf(x[i], 0, taints[i]);
      derivatives[i] = function(x[i]);
    }
    activated = widen(narrow<T>(x));
    result = times<T>(activated, up);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) taints[i] = fmaf(static_cast<float>(result[i]), 0, taints[i]);
  }

  __device__ __forceinline__ Pack<T, kPackSize> of_gate(const Eight& dy, const Eight& up) const {
    return times<T>(widen(times<T>(dy, up)), derivatives);
  }
  __device__ __forceinline__ Pack<T, kPackSize> of_up(const Eight& dy) const { return times<T>(dy, activated); }

  Eight derivatives;
  Eight activated;
  Pack<T, kPackSize> result;
};

}  // namespace mezzo
