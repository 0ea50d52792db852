// The kernels that pass over whole tensors.

#include "mezzo/framework/tensor/draws.h"
#include "mezzo/ops/batch_norm/channel_rule.h"
#include "mezzo/ops/batch_norm/norm_packs.cuh"
#include "mezzo/ops/batch_norm/row_walk.cuh"

namespace mezzo {
namespace {

using enum RowWalk::Order;

// Adds up the sums of the threads that share a channel, in a fixed order, and stores them as this block's part.
template <int N>
__device__ void store_part(const RowWalk& walk, const SumsPack<N>& sums, float* partial_sums) {
  __shared__ Floats<N> of_thread[2][kBlockThreads];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  of_thread[0][thread] = sums.first;
  of_thread[1][thread] = sums.second;
  for (unsigned levels = blockDim.y, kept; levels > 1; levels = kept) {
    kept = (levels + 1) / 2;
    __syncthreads();
    if (threadIdx.y + kept >= levels) continue;
    for (Floats<N>* sum : {of_thread[0], of_thread[1]}) {
      const Floats<N> upper = sum[thread + kept * blockDim.x];
      for (int i = 0; i < N; ++i) sum[thread][i] += upper[i];
    }
  }
  if (threadIdx.y != 0 || walk.channel() >= walk.channels) return;
  for (int k = 0; k < 2; ++k) {
    store_pack(partial_sums + (walk.part() * 2 + k) * walk.channels + walk.channel(), of_thread[k][thread]);
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kBlockThreads, 4) moments_kernel(RowWalk walk, const T* x, float* partial_sums) {
  await_inputs();
  SumsPack<N> sums;
  if (walk.channel() < walk.channels) {
    walk.each<Pack<T, N>>([&](auto& slot, int64_t offset) { slot = load_pack<N>(x + offset); },
                          [&](auto& slot, int64_t) { sums.add_moments(widen(slot)); });
  }
  store_part(walk, sums, partial_sums);
}

template <class T, int N>
struct TwoPacks {
  Fetched<T, N> x;
  Fetched<T, N> other;
};

// A SampleDrop on a tensor of fewer than 2^31 elements.
struct DeviceDrop {
  DeviceDrop(const SampleDrop& drop, const Tensor& x)
      : key(drop.defined() ? drop.key.data<uint64_t>() : nullptr),
        probability(drop.probability),
        sample_size(drop.defined() ? x.numel() / x.size(0) : 1) {}

  __device__ __forceinline__ float factor(int64_t offset) const {
    return DropRule{probability, 1}.factor(*key, sample_size.quotient(static_cast<int>(offset)));
  }

  template <class T, int N>
  __device__ __forceinline__ void apply(Floats<N>& values, int64_t offset) const {
    const float by = factor(offset);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= by;
    values = widen(narrow<T>(values));
  }

  const uint64_t* key;
  float probability;
  Divisor sample_size;
};

enum class Addend : uint8_t { kNone, kPlain, kNormalized };

template <class T, int N>
constexpr bool kCanActivate = sizeof(T) == 2 && N == kPackSize;

template <class T, int N, Addend kAddend, bool kDrops, bool kActivates = false>
__global__ void __launch_bounds__(kBlockThreads)
    normalize_kernel(RowWalk walk, NormInput<T> x, const float* coefficients, const T* addend,
                     const float* addend_coefficients, bool relu, T* out, uint8_t* mask, bool addend_may_mask,
                     DeviceDrop drop, Op activation, OverflowFlag flag) {
  const bool takes_part = walk.channel() < walk.channels;
  TwoPacks<T, N> slots[RowWalk::kRowsInFlight];
  // x is older than the coefficients, whose kernel lets this one start only once x is there.
  if constexpr (sizeof(T) > 2) await_inputs();
  if (takes_part)
    walk.in_row_tile(walk.part(), slots, [&](auto& slot, PackPlace place) { slot.x.load_early(x.at(place)); });
  if constexpr (sizeof(T) == 2) await_inputs();
  if (!takes_part) return;
  if constexpr (kAddend != Addend::kNone)
    walk.in_row_tile(walk.part(), slots, [&](auto& slot, int64_t offset) { slot.other.load(addend + offset); });
  const NormPack<N> norm(coefficients, walk.channels, walk.channel());
  NormPack<N> addend_norm;
  if constexpr (kAddend == Addend::kNormalized) addend_norm = {addend_coefficients, walk.channels, walk.channel()};
  walk.in_row_tile(walk.part(), slots, [&](auto& slot, int64_t offset) {
    Floats<N> values = norm.apply(slot.x.pack());
    if constexpr (kDrops) drop.apply<T>(values, offset);
    if constexpr (kAddend == Addend::kPlain) add_watched(values, slot.other.pack(), addend_may_mask, flag);
    if constexpr (kAddend == Addend::kNormalized) add_rounded<T>(values, addend_norm.apply(slot.other.pack()));
    if constexpr (kAddend != Addend::kPlain) flag.raise_if(!are_finite(values));
    if constexpr (kActivates) {
      with_norm_activation(activation, [&](auto function) {
#pragma unroll
        for (int i = 0; i < N; ++i) function(values[i]);
      });
    } else if (relu) {
      [[maybe_unused]] const unsigned open = rectify_all(values);
      if constexpr (kAddend != Addend::kNone) mask[static_cast<uint64_t>(offset) / N] = open;
    }
    store_pack(out + offset, narrow<T>(values));
  });
}

template <class T, int N, bool kActivates>
__global__ void __launch_bounds__(kBlockThreads, 2)
    backward_epilogue_kernel(RowWalk walk, const T* dy, DeviceBackwardEpilogue<T> epilogue, T* out,
                             float* partial_sums) {
  struct Slot {
    Pack<T, N> dy;
    typename DeviceBackwardEpilogue<T>::template Loaded<N> rest;
  };
  await_inputs();
  SumsPack<N> sums;
  if (walk.channel() < walk.channels) {
    const NormPack<N> norm(epilogue.coefficients, walk.channels, walk.channel());
    walk.each<Slot>(
        [&](Slot& slot, PackPlace place) {
          slot.dy = load_pack<N>(dy + place.offset);
          epilogue.load(slot.rest, place);
        },
        [&](Slot& slot, int64_t offset) {
          const Pack<T, N> g = epilogue.template pass<kActivates>(slot.dy, slot.rest, norm, sums);
          if (out != nullptr) store_pack(out + offset, g);
        });
  }
  store_part(walk, sums, partial_sums);
}

// Few samples are dropped, so it reads those alone, and takes their sums off the `parts` sums of all.
template <class T, int N>
__global__ void __launch_bounds__(kBlockThreads, 2)
    kept_sums_kernel(RowWalk walk, const T* g, DeviceBackwardEpilogue<T> epilogue, DeviceDrop drop, const float* of_all,
                     int64_t parts, float* partial_sums) {
  struct Slot : TwoPacks<T, N> {
    bool dropped;
  };
  await_inputs();
  SumsPack<N> sums;
  if (walk.channel() < walk.channels) {
    const NormPack<N> norm(epilogue.coefficients, walk.channels, walk.channel());
    walk.each<Slot>(
        [&](Slot& slot, PackPlace place) {
          slot.dropped = drop.factor(place.offset) == 0;
          if (!slot.dropped) return;
          slot.x.load(epilogue.x.at(place));
          slot.other.load(g + place.offset);
        },
        [&](Slot& slot, int64_t) {
          if (!slot.dropped) return;
          const Floats<N> x = widen(slot.x.pack());
          const Floats<N> gradient = widen(slot.other.pack());
#pragma unroll
          for (int i = 0; i < N; ++i) sums.add(i, -gradient[i], x[i] - norm.mean[i]);
        });
    for (int64_t part = walk.part() * blockDim.y + threadIdx.y; part < parts; part += walk.parts * blockDim.y) {
      const float* first = of_all + part * 2 * walk.channels + walk.channel();
#pragma unroll
      for (int i = 0; i < N; ++i) {
        sums.first[i] += first[i];
        sums.second[i] += first[walk.channels + i];
      }
    }
    const float by = DropRule{drop.probability, 1}.factor_if_kept();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sums.first[i] *= by;
      sums.second[i] *= by;
    }
  }
  store_part(walk, sums, partial_sums);
}

template <class T, int N, bool kDrops, bool kActivates = false>
__global__ void __launch_bounds__(kBlockThreads)
    input_gradient_kernel(RowWalk walk, const T* given, DeviceBackwardEpilogue<T> epilogue, const float* terms,
                          DeviceDrop drop, T* dx) {
  const bool takes_part = walk.channel() < walk.channels;
  TwoPacks<T, N> slots[RowWalk::kRowsInFlight];
  // Likewise, both are older than the terms.
  if constexpr (sizeof(T) > 2) await_inputs();
  if (takes_part) {
    walk.in_row_tile(walk.part(), slots, [&](auto& slot, PackPlace place) {
      slot.x.load_early(epilogue.x.at(place));
      slot.other.load_early(given + place.offset);
    });
  }
  if constexpr (sizeof(T) == 2) await_inputs();
  if (!takes_part) return;
  const NormPack<N> norm(epilogue.coefficients, walk.channels, walk.channel());
  const TermsPack<N> through(terms, walk.channels, walk.channel());
  walk.in_row_tile(walk.part(), slots, [&](auto& slot, int64_t offset) {
    Floats<N> g = widen(slot.other.pack());
    if constexpr (kActivates) {
      norm.take_derivative(epilogue.activation, g, slot.x.pack());
    } else if (epilogue.relu_from_x) {
      norm.shut(g, slot.x.pack());
    }
    if constexpr (kDrops) drop.apply<T>(g, offset);
    store_pack(dx + offset, through.input_gradient_of(g, slot.x.pack(), norm));
  });
}

// A small norm's time is mostly its launches. So each block adds up the partial sums for itself, and no kernel for the
// totals runs before this one.
constexpr int kMostSmallChannels = 128;
constexpr int kMostSmallSums = 32 << 10;

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    small_gradient_kernel(RowWalk walk, const T* given, DeviceBackwardEpilogue<T> epilogue, ChannelGradients rule,
                          const float* partial_sums, int parts, T* dx) {
  constexpr int N = kPackSize;
  constexpr int kInFlight = 8;
  __shared__ Floats<4> of_thread[kBlockThreads];
  __shared__ __align__(16) float terms[kTermRows * kMostSmallChannels];
  const int channels = static_cast<int>(walk.channels);
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int parts_at_once = blockDim.y / 4;
  const int summing = parts_at_once * channels / 2;
  if (thread < channels && thread % N == 0) prefetch_line(rule.inverse_deviations + thread);
  await_inputs();
  TwoPacks<T, N> slots[RowWalk::kRowsInFlight];
  walk.in_row_tile(walk.part(), slots, [&](auto& slot, PackPlace place) {
    slot.x.load(epilogue.x.at(place));
    slot.other.load(given + place.offset);
  });
  const float inverse_deviation = rule.inverse_deviations[min(thread, channels - 1)];
  const NormPack<N> norm(epilogue.coefficients, channels, walk.channel());

  Floats<4> own{};
  const int count = parts * channels / 2;
  for (int first = thread; thread < summing && first < count; first += kInFlight * summing) {
    Floats<4> loaded[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * summing < count) loaded[k] = load_pack<4>(partial_sums + (first + k * summing) * 4);
    }
#pragma unroll
    for (int i = 0; i < kInFlight * 4; ++i) own[i % 4] += loaded[i / 4][i % 4];
  }
  of_thread[thread] = own;
  __syncthreads();
  if (thread < channels) {
    const float* column = &of_thread[0][0] + thread;
    TwoSums sums;
#pragma unroll 8
    for (int i = 0; i < parts_at_once; ++i, column += 2 * channels)
      sums = {sums.first + column[0], sums.second + column[channels]};
    rule.write_terms(sums, inverse_deviation, thread, terms);
    if (blockIdx.x == 0) rule.use(sums, inverse_deviation, thread);
  }
  __syncthreads();

  const TermsPack<N> through(terms, channels, walk.channel());
  walk.in_row_tile(walk.part(), slots, [&](auto& slot, int64_t offset) {
    Floats<N> g = widen(slot.other.pack());
    if (epilogue.relu_from_x) norm.shut(g, slot.x.pack());
    store_pack(dx + offset, through.input_gradient_of(g, slot.x.pack(), norm));
  });
}

bool suits_small_kernel(const RowWalk& walk, const Tensor& partial_sums) {
  return walk.channels <= kMostSmallChannels && walk.parts <= 2 * cuda_context().sm_count &&
         partial_sums.numel() <= kMostSmallSums;
}

template <class T, int N, bool kDrops>
auto* normalize_kernel_for(const Normalization& normalization) {
  if (normalization.addend_coefficients.defined()) return normalize_kernel<T, N, Addend::kNormalized, kDrops>;
  if (normalization.addend.defined()) return normalize_kernel<T, N, Addend::kPlain, kDrops>;
  return normalize_kernel<T, N, Addend::kNone, kDrops>;
}

Tensor new_sums(const RowWalk& walk, Device device) {
  return Tensor::empty({walk.parts, 2, walk.channels}, DType::kFloat32, device);
}

}  // namespace

WithSums sum_moments(Cuda, const Tensor& x) {
  WithSums result{x};
  with_channel_packs(x, [&]<class T, int N>(T, Int<N>) {
    const RowWalk walk(x, N, kDescending, 4);
    result.partial_sums = new_sums(walk, x.device());
    launch(moments_kernel<T, N>, walk.grid(), walk, x.data<T>(), result.partial_sums.data<float>());
  });
  return result;
}

Normalized normalize(Cuda, const Normalization& normalization) {
  const Tensor& x = normalization.x;
  const bool adds = normalization.addend.defined();
  Normalized result{empty_like(x)};
  with_channel_packs(x, [&]<class T, int N>(T, Int<N>) {
    if (adds && normalization.relu) result.mask = Tensor::empty({x.numel() / N}, DType::kUInt8, x.device());
    auto* kernel = normalization.drop.defined() ? normalize_kernel_for<T, N, true>(normalization)
                                                : normalize_kernel_for<T, N, false>(normalization);
    if (normalization.activation) kernel = normalize_kernel<T, N, Addend::kNone, false, kCanActivate<T, N>>;
    const RowWalk walk(x, N, kDescending);
    launch(kernel, walk.grid(), walk, NormInput<T>(x), normalization.coefficients.data<float>(),
           data_or_null<T>(normalization.addend), data_or_null<float>(normalization.addend_coefficients),
           normalization.relu, result.values.data<T>(), data_or_null<uint8_t>(result.mask),
           normalization.addend_may_mask, DeviceDrop(normalization.drop, x),
           normalization.activation.value_or(Op::kRelu), overflow_flag(x.device()));
  });
  return result;
}

WithSums run_backward_epilogue(Cuda, const Tensor& dy, const BackwardEpilogue& epilogue) {
  WithSums result{epilogue.must_store() ? empty_like(dy) : dy};
  with_channel_packs(dy, [&]<class T, int N>(T, Int<N>) {
    const RowWalk walk(dy, N, kDescending, 2);
    result.partial_sums = new_sums(walk, dy.device());
    launch(epilogue.activation ? backward_epilogue_kernel<T, N, kCanActivate<T, N>>
                               : backward_epilogue_kernel<T, N, false>,
           walk.grid(), walk, dy.data<T>(), DeviceBackwardEpilogue<T>(epilogue),
           epilogue.must_store() ? result.values.data<T>() : nullptr, result.partial_sums.data<float>());
  });
  return result;
}

Tensor sums_behind_drop(Cuda, const WithSums& g, const BackwardEpilogue& epilogue, const SampleDrop& drop) {
  Tensor sums;
  with_channel_packs(epilogue.x, [&]<class T, int N>(T, Int<N>) {
    const RowWalk walk(epilogue.x, N, kDescending, 2);
    sums = new_sums(walk, epilogue.x.device());
    launch(kept_sums_kernel<T, N>, walk.grid(), walk, g.values.data<T>(), DeviceBackwardEpilogue<T>(epilogue),
           DeviceDrop(drop, epilogue.x), g.partial_sums.data<float>(), g.partial_sums.size(0), sums.data<float>());
  });
  return sums;
}

Tensor norm_input_gradient(Cuda cuda, const Tensor& g, const BackwardEpilogue& epilogue, const GradientSums& sums,
                           const SampleDrop& drop) {
  Tensor dx = empty_like(g);
  with_channel_packs(g, [&]<class T, int N>(T, Int<N>) {
    const RowWalk walk(g, N, kAscending);
    if constexpr (kCanActivate<T, N>) {
      if (!drop.defined() && !epilogue.activation && suits_small_kernel(walk, sums.partial_sums)) {
        return launch(small_gradient_kernel<T>, walk.grid(), walk, g.data<T>(), DeviceBackwardEpilogue<T>(epilogue),
                      ChannelGradients(sums), sums.partial_sums.data<float>(),
                      static_cast<int>(sums.partial_sums.size(0)), dx.data<T>());
      }
    }
    finish_gradient_sums(cuda, sums);
    auto* kernel = drop.defined() ? input_gradient_kernel<T, N, true> : input_gradient_kernel<T, N, false>;
    if (epilogue.activation) kernel = input_gradient_kernel<T, N, false, kCanActivate<T, N>>;
    launch(kernel, walk.grid(), walk, g.data<T>(), DeviceBackwardEpilogue<T>(epilogue), sums.terms.data<float>(),
           DeviceDrop(drop, g), dx.data<T>());
  });
  return dx;
}

}  // namespace mezzo
