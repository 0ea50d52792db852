// Squeeze-and-excite behind a norm's activation. Its passes find the activation from the norm's input, and its gradient
// goes straight through the gate, so neither is stored.

#include "mezzo/ops/batch_norm/norm_packs.cuh"
#include "mezzo/ops/elementwise/sample_gain.cuh"
#include "mezzo/ops/fusion/sample_gain.h"

namespace mezzo {
namespace {

struct ActivatedNorm {
  explicit ActivatedNorm(const Gate& gate)
      : coefficients(gate.coefficients.data<float>()),
        activation(gate.activation.value_or(Op::kRelu)),
        flag(overflow_flag(gate.x.device())) {}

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
    gate_samples_kernel(SampleWalk walk, const T* dy, DeviceScaling<T> scaling, DeviceGate<T> gate, T* out,
                        float* partial_sums) {
  struct Slot {
    Fetched<T, kPackSize> dy, x;
  };
  SumsPack<kPackSize> sums;
  await_inputs();
  if (walk.channel() < walk.width) {
    const NormPack<kPackSize> norm(gate.coefficients, walk.width, walk.channel());
    const SampleFactors<T> factors(scaling, walk);
    walk.each<Slot>(
        [&](Slot& slot, int64_t offset) {
          slot.dy.load(dy + offset);
          slot.x.load(gate.x + offset);
        },
        [&](Slot& slot, int64_t offset) {
          const Pack<T, kPackSize> scaled = factors.shifted(factors.product(widen(slot.dy.pack())));
          store_pack(out + offset, gate.template pass<true, kPackSize>(scaled, {slot.x}, norm, sums));
        });
  }
  float* own = partial_sums + int64_t{walk.part()} * 2 * walk.width;
  walk.add_up(sums.first, [&](int channel, float total) { own[channel] = total; });
  __syncthreads();
  walk.add_up(sums.second, [&](int channel, float total) { own[walk.width + channel] = total; });
}

}  // namespace

void scale_activated_samples(Cuda, const Gate& gate, const SampleScaling& scaling, const Tensor& out) {
  with_half_type(gate.x.dtype(), [&]<class T>(T) { launch_scaling<T>(gate.x, ActivatedNorm(gate), scaling, out); });
}

void sum_activated_samples(Cuda, const Gate& gate, const Tensor& other, float factor, const Tensor& out) {
  with_half_type(gate.x.dtype(), [&]<class T>(T) { launch_sums<T>(gate.x, ActivatedNorm(gate), other, factor, out); });
}

WithSums gate_scaled_samples(Cuda, const SampleScaling& dy, const Gate& gate) {
  const SampleWalk walk = walk_for_sums(gate.x);
  const WithSums result{empty_like(gate.x),
                        Tensor::empty({walk.samples * walk.slices, 2, walk.width}, DType::kFloat32, gate.x.device())};
  with_half_type(gate.x.dtype(), [&]<class T>(T) {
    launch(gate_samples_kernel<T>, walk.grid(), walk, dy.x.data<T>(), DeviceScaling<T>(dy), DeviceGate<T>(gate),
           result.values.data<T>(), result.partial_sums.data<float>());
  });
  return result;
}

}  // namespace mezzo
