#pragma once

#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/batch_norm/kernels.h"
#include "mezzo/ops/elementwise/activations.cuh"

namespace mezzo {

// Batch norm's arithmetic on N neighbouring channels, for every kernel that takes part of it in. All is FP32, and
// rounds to T just where the separate ops would store, so that fusing changes neither values nor overflows.

template <int N>
struct NormPack {
  NormPack() = default;
  __device__ NormPack(const float* coefficients, int64_t channels, int64_t channel)
      : mean(load_pack<N>(coefficients + kMean * channels + channel)),
        scale(load_pack<N>(coefficients + kScale * channels + channel)),
        shift(load_pack<N>(coefficients + kShift * channels + channel)) {}

  template <class T>
  __device__ __forceinline__ Floats<N> apply(const Pack<T, N>& x) const {
    Floats<N> values = widen(x);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = normalized(values[i], mean[i], scale[i], shift[i]);
    return widen(narrow<T>(values));
  }

  // Zeroes g where a ReLU of the output is shut.
  template <class T>
  __device__ __forceinline__ void shut(Floats<N>& g, const Pack<T, N>& x) const {
    const Floats<N> output = apply(x);
#pragma unroll
    for (int i = 0; i < N; ++i) g[i] = gated(g[i], !(output[i] <= 0));
  }

  // Multiplies g by the slope of another activation of the output.
  template <class T>
  __device__ __forceinline__ void take_slope(Op activation, Floats<N>& g, const Pack<T, N>& x) const {
    Floats<N> output = apply(x);
    with_norm_activation(activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < N; ++i) g[i] *= function(output[i]);
    });
    g = widen(narrow<T>(g));
  }

  Floats<N> mean;
  Floats<N> scale;
  Floats<N> shift;
};

template <int N>
struct TermsPack {
  __device__ TermsPack(const float* terms, int64_t channels, int64_t channel)
      : through_mean(load_pack<N>(terms + kThroughMean * channels + channel)),
        through_variance(load_pack<N>(terms + kThroughVariance * channels + channel)) {}

  template <class T>
  __device__ __forceinline__ Pack<T, N> input_gradient_of(Floats<N> g, const Pack<T, N>& input,
                                                          const NormPack<N>& norm) const {
    const Floats<N> x = widen(input);
#pragma unroll
    for (int i = 0; i < N; ++i)
      g[i] = input_gradient(g[i], x[i] - norm.mean[i], norm.scale[i], through_mean[i], through_variance[i]);
    return narrow<T>(g);
  }

  Floats<N> through_mean;
  Floats<N> through_variance;
};

template <class T, int N>
__device__ __forceinline__ void add_rounded(Floats<N>& values, const Floats<N>& addend) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] += addend[i];
  values = widen(narrow<T>(values));
}

// The same, raising the flag for a sum that is not finite, unless that comes from an addend which may be a mask.
template <class T, int N>
__device__ __forceinline__ void add_watched(Floats<N>& values, const Pack<T, N>& addend, bool addend_may_mask,
                                            OverflowFlag flag) {
  const Floats<N> alone = values;
  add_rounded<T>(values, widen(addend));
  if (are_finite(values)) return;
  const bool may_mask = addend_may_mask && are_finite(alone);
#pragma unroll
  for (int i = 0; i < N; ++i)
    flag.raise_if(!is_finite(values[i]) && !(may_mask && !is_finite(static_cast<float>(addend[i]))));
}

// Returns a bit for each value that the ReLU lets through.
template <int N>
__device__ __forceinline__ unsigned rectify_all(Floats<N>& values) {
  unsigned open = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    open |= values[i] <= 0 ? 0 : 1U << i;
    values[i] = rectify(values[i]);
  }
  return open;
}

template <int N>
struct SumsPack {
  __device__ __forceinline__ void add_moments(const Floats<N>& x) {
#pragma unroll
    for (int i = 0; i < N; ++i) add(i, x[i], x[i]);
  }
  __device__ __forceinline__ void add(int i, float a, float b) {
    first[i] += a;
    second[i] = fmaf(a, b, second[i]);
  }

  Floats<N> first{};
  Floats<N> second{};
};

// A Gate on the GPU. A mask has a bit for each element if channels come in whole packs, else a byte.
template <class T>
struct DeviceGate {
  explicit DeviceGate(const Gate& gate)
      : x(data_or_null<T>(gate.x)),
        other(data_or_null<T>(gate.other)),
        mask(data_or_null<uint8_t>(gate.mask)),
        coefficients(data_or_null<float>(gate.coefficients)),
        relu_from_x(gate.relu_from_x),
        activation(gate.activation.value_or(Op::kRelu)) {}

  template <int N>
  struct Loaded {
    Pack<T, N> x;
    Pack<T, N> other;
    unsigned open;
  };

  __device__ __forceinline__ void prefetch(int offset) const {
    if (x != nullptr) prefetch_line(x + offset);
    if (other != nullptr) prefetch_line(other + offset);
    if (mask != nullptr) prefetch_line(mask + offset / 8);
  }

  // Loading is apart from using, so that a thread can have several loads in flight.
  template <int N>
  __device__ __forceinline__ void load(Loaded<N>& into, int64_t offset) const {
    into.x = {};
    if (x != nullptr) into.x = load_pack<N>(x + offset);
    if (other != nullptr) into.other = load_pack<N>(other + offset);
    into.open = ~0U;
    if (mask != nullptr) into.open = mask[N == 1 ? offset : offset >> 3];
    if constexpr (N == 4) into.open >>= offset & 4;
  }

  // Returns g, and adds it to the sums. A shut element is multiplied too, so that an x that overflowed shows as NaN.
  template <bool kActivates = false, int N>
  __device__ __forceinline__ Pack<T, N> pass(const Pack<T, N>& dy, const Loaded<N>& loaded, const NormPack<N>& norm,
                                             SumsPack<N>& sums) const {
    Floats<N> g = widen(dy);
    if (other != nullptr) add_rounded<T>(g, widen(loaded.other));
    if constexpr (kActivates) {
      norm.take_slope(activation, g, loaded.x);
    } else if (relu_from_x) {
      norm.shut(g, loaded.x);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) g[i] = gated(g[i], (loaded.open & (1U << i)) != 0);
    }
    const Floats<N> input = widen(loaded.x);
#pragma unroll
    for (int i = 0; i < N; ++i) sums.add(i, g[i], input[i] - norm.mean[i]);
    return narrow<T>(g);
  }

  const T* x;  // null if it was never stored; only the sums of g then mean anything
  const T* other;
  const uint8_t* mask;
  const float* coefficients;
  bool relu_from_x;
  Op activation;  // for a kernel that was compiled to apply one
};

}  // namespace mezzo
