// Squeeze-and-excite behind a norm's activation. Its passes find the activation from the norm's input, and its gradient
// goes straight through the backward epilogue, so neither is stored.

#include "mezzo/ops/batch_norm/norm_packs.cuh"
#include "mezzo/ops/elementwise/sample_scale.cuh"
#include "mezzo/ops/fusion/sample_scale.h"

namespace mezzo {
namespace {

struct ActivatedNorm {
  explicit ActivatedNorm(const BackwardEpilogue& epilogue)
      : coefficients(epilogue.coefficients.data<float>()),
        activation(epilogue.activation.value_or(Op::kRelu)),
        flag(overflow_flag(epilogue.x.device())) {}

  struct Reader;

  const float* coefficients;
  Op activation;
  OverflowFlag flag;
};

struct ActivatedNorm::Reader {
  __device__ Reader(const ActivatedNorm& of, const SampleWalk& walk)
      : source(of), norm(of.coefficients, walk.width, walk.channel()) {}

  template <class T>
  __device__ __forceinline__ Eight operator()(const Pack<T, kPackSize>& x) const {
    Eight values = norm.apply(x);
    source.flag.raise_if(!are_finite(values));
    with_norm_activation(source.activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) function(values[i]);
    });
    return widen(narrow<T>(values));
  }

  ActivatedNorm source;
  NormPack<kPackSize> norm;
};

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    sample_epilogue_kernel(SampleWalk walk, const T* dy, DeviceScaling<T> scaling, DeviceBackwardEpilogue<T> epilogue,
                           T* out, float* partial_sums) {
  struct Slot {
    Fetched<T, kPackSize> dy, x;
  };
  SumsPack<kPackSize> sums;
  await_inputs();
  if (walk.channel() < walk.width) {
    const NormPack<kPackSize> norm(epilogue.coefficients, walk.width, walk.channel());
    const SampleFactors<T> factors(scaling, walk);
    walk.each<Slot>(
        [&](Slot& slot, PackPlace place) {
          slot.dy.load(dy + place.offset);
          slot.x.load(epilogue.x.at(place));
        },
        [&](Slot& slot, int64_t offset) {
          const Pack<T, kPackSize> scaled = factors.shifted(factors.product(widen(slot.dy.pack())));
          store_pack(out + offset, epilogue.template pass<true, kPackSize>(scaled, {slot.x}, norm, sums));
        });
  }
  float* own = partial_sums + int64_t{walk.part()} * 2 * walk.width;
  walk.add_up(sums.first, [&](int channel, float total) { own[channel] = total; });
  __syncthreads();
  walk.add_up(sums.second, [&](int channel, float total) { own[walk.width + channel] = total; });
}

}  // namespace

void scale_activated_samples(Cuda, const BackwardEpilogue& epilogue, const SampleScaling& scaling, const Tensor& out) {
  with_half_type(epilogue.x.dtype(),
                 [&]<class T>(T) { launch_scaling<T>(epilogue.x, ActivatedNorm(epilogue), scaling, out); });
}

void sum_activated_samples(Cuda, const BackwardEpilogue& epilogue, const Tensor& other, float factor,
                           const Tensor& out) {
  with_half_type(epilogue.x.dtype(),
                 [&]<class T>(T) { launch_sums<T>(epilogue.x, ActivatedNorm(epilogue), other, factor, out); });
}

WithSums scale_samples_through_epilogue(Cuda, const SampleScaling& dy, const BackwardEpilogue& epilogue) {
  const SampleWalk walk = walk_for_sums(epilogue.x);
  const WithSums result{empty_like(epilogue.x), Tensor::empty({walk.samples * walk.slices, 2, walk.width},
                                                              DType::kFloat32, epilogue.x.device())};
  with_half_type(epilogue.x.dtype(), [&]<class T>(T) {
    launch(sample_epilogue_kernel<T>, walk.grid(), walk, dy.x.data<T>(), DeviceScaling<T>(dy),
           DeviceBackwardEpilogue<T>(epilogue), result.values.data<T>(), result.partial_sums.data<float>());
  });
  return result;
}

}  // namespace mezzo
