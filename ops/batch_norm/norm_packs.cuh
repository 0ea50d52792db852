#pragma once

#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/kernels/activations.cuh"
#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/batch_norm/kernels.h"
#include "mezzo/ops/elementwise/fetched.cuh"

namespace mezzo {

// Batch norm's arithmetic on N neighbouring channels, for every kernel that takes part of it in. All is FP32, and
// rounds to T just where the separate ops would store, so that fusing changes neither values nor overflows.

template <int N>
struct NormPack {
  NormPack() = default;
  __device__ NormPack(const float* coefficients, int64_t channels, int64_t channel)
      : mean(load_pack<N>(coefficients + kMean * channels + channel)),
        scale(load_pack<N>(coefficients + kScale * channels + channel)),
        bias(load_pack<N>(coefficients + kBias * channels + channel)) {}

  template <class T>
  __device__ __forceinline__ Pack<T, N> rounded(const Pack<T, N>& x) const {
    Floats<N> values = widen(x);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = normalized(values[i], mean[i], scale[i], bias[i]);
    return narrow<T>(values);
  }
  template <class T>
  __device__ __forceinline__ Floats<N> apply(const Pack<T, N>& x) const {
    return widen(rounded(x));
  }

  // Zeroes g where a ReLU of the output is shut.
  template <class T>
  __device__ __forceinline__ void shut(Floats<N>& g, const Pack<T, N>& x) const {
    const Floats<N> output = apply(x);
#pragma unroll
    for (int i = 0; i < N; ++i) g[i] = gated(g[i], !(output[i] <= 0));
  }

  // Multiplies g by the derivative of another activation of the output.
  template <class T>
  __device__ __forceinline__ void take_derivative(Op activation, Floats<N>& g, const Pack<T, N>& x) const {
    Floats<N> output = apply(x);
    with_norm_activation(activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < N; ++i) g[i] *= function(output[i]);
    });
    g = widen(narrow<T>(g));
  }

  Floats<N> mean;
  Floats<N> scale;
  Floats<N> bias;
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

// A norm's input, which may be the start of each of a larger tensor's rows.
template <class T>
class NormInput {
 public:
  explicit NormInput(const Tensor& x) {
    const View view = x.defined() ? view_of(x) : View();
    const int64_t pitch = view.is_private && !node_of(view.base) ? pitch_of(view) : 0;
    const bool has_gaps = pitch > 0 && (pitch | x.size(-1)) % kPackSize == 0 && view.base.numel() < int64_t{1} << 31;
    // A part of the base, so that a profile counts what is read.
    start_ = data_or_null<T>(has_gaps ? view.base.alias(x.shape()) : x);
    if (has_gaps) gap_ = static_cast<int>(pitch - x.size(-1));
  }

  __device__ __forceinline__ explicit operator bool() const { return start_ != nullptr; }
  __device__ __forceinline__ int gap() const { return gap_; }
  __device__ __forceinline__ const T* at(PackPlace place) const { return start_ + place.offset + place.row * gap_; }

 private:
  const T* start_;
  int gap_ = 0;
};

// A BackwardEpilogue on the GPU. A mask has a bit for each element if channels come in whole packs, else a byte.
template <class T>
struct DeviceBackwardEpilogue {
  explicit DeviceBackwardEpilogue(const BackwardEpilogue& epilogue)
      : x(epilogue.x),
        other(data_or_null<T>(epilogue.other)),
        mask(data_or_null<uint8_t>(epilogue.mask)),
        coefficients(data_or_null<float>(epilogue.coefficients)),
        relu_from_x(epilogue.relu_from_x),
        activation(epilogue.activation.value_or(Op::kRelu)) {}

  template <int N>
  struct Loaded {
    Fetched<T, N> x{};
    Fetched<T, N> other{};
    unsigned open = ~0U;
    unsigned first_bit = 0;
  };

  __device__ __forceinline__ void prefetch(int offset, int row) const {
    if (x) prefetch_line(x.at({offset, row}));
    if (other != nullptr) prefetch_line(other + offset);
    if (mask != nullptr) prefetch_line(mask + offset / 8);
  }

  // Loading is apart from using, so that a thread can have several loads in flight.
  template <int N>
  __device__ __forceinline__ void load(Loaded<N>& into, PackPlace place) const {
    const int64_t offset = place.offset;
    into = {};
    if (x) into.x.load(x.at(place));
    if (other != nullptr) into.other.load(other + offset);
    if (mask != nullptr) into.open = mask[N == 1 ? offset : offset >> 3];
    if constexpr (N == 4) into.first_bit = offset & 4;
  }

  // Returns g, and adds it to the sums. A shut element is multiplied too, so that an x that overflowed shows as NaN.
  template <bool kActivates = false, int N>
  __device__ __forceinline__ Pack<T, N> pass(const Pack<T, N>& dy, const Loaded<N>& loaded, const NormPack<N>& norm,
                                             SumsPack<N>& sums) const {
    const Pack<T, N> input = loaded.x.pack();
    Pack<T, N> result;
    if constexpr (sizeof(T) == 2 && N > 1 && !kActivates) {
      result = gate_in_pairs(dy, loaded, norm);
    } else {
      Floats<N> g = widen(dy);
      if (other != nullptr) add_rounded<T>(g, widen(loaded.other.pack()));
      if constexpr (kActivates) {
        norm.take_derivative(activation, g, input);
      } else if (relu_from_x) {
        norm.shut(g, input);
      } else {
#pragma unroll
        for (int i = 0; i < N; ++i) g[i] = gated(g[i], (loaded.open >> loaded.first_bit & 1U << i) != 0);
      }
      result = narrow<T>(g);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) sums.add(i, result[i], static_cast<float>(input[i]) - norm.mean[i]);
    return result;
  }

  // Two halves to an instruction, which rounds as FP32 and a store would.
  template <int N>
  __device__ __forceinline__ Pack<T, N> gate_in_pairs(Pack<T, N> g, const Loaded<N>& loaded,
                                                      const NormPack<N>& norm) const {
    constexpr bool kIsFp16 = std::is_same_v<T, __half>;
    using Pair = std::conditional_t<kIsFp16, __half2, __nv_bfloat162>;
    const auto pair_of = [](uint32_t word) { return reinterpret_cast<const Pair&>(word); };
    Pair derivatives[N / 2];
    if (relu_from_x) {
      const Pack<T, N> output = norm.rounded(loaded.x.pack());
#pragma unroll
      for (int i = 0; i < N / 2; ++i)
        derivatives[i] = __hgtu2(reinterpret_cast<const Pair&>(output[2 * i]), pair_of(0));
    } else {
      // Each odd bit goes into the upper half, and a product makes 1 of each bit.
      constexpr uint32_t kOne = kIsFp16 ? 0x3C00 : 0x3F80;
      const uint32_t bits = (loaded.open >> loaded.first_bit & 0xFF) * 0x8001;
#pragma unroll
      for (int i = 0; i < N / 2; ++i) derivatives[i] = pair_of((bits & 0x10001 << 2 * i) * (kOne >> 2 * i));
    }
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      Pair& own = reinterpret_cast<Pair&>(g[2 * i]);
      own = __hmul2_rn(__hadd2_rn(own, pair_of(loaded.other.words[i])), derivatives[i]);
    }
    return g;
  }

  NormInput<T> x;  // null if it was never stored; only the sums of g then mean anything
  const T* other;
  const uint8_t* mask;
  const float* coefficients;
  bool relu_from_x;
  Op activation;  // for a kernel that was compiled to apply one
};

}  // namespace mezzo
