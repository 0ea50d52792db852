#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/elementwise/sample_gain.h"
#include "mezzo/ops/reduce/kernels.h"

namespace mezzo {
namespace {

constexpr int kInFlight = 4;
using Eight = Floats<kPackSize>;

// A block takes some packs of channels in a slice of one sample's rows. threadIdx.x picks the pack.
struct SampleWalk {
  // It makes about that many blocks, or fewer where a thread would get less than a round of rows.
  SampleWalk(const Tensor& x, int64_t blocks)
      : samples(static_cast<int>(x.size(0))),
        width(static_cast<int>(x.size(-1))),
        rows(static_cast<int>(x.numel() / samples / width)),
        across(static_cast<int>(ceil_div(width / kPackSize, kWarpSize))),
        lanes(static_cast<int>(ceil_div(width / kPackSize, across))),
        levels(std::min(kBlockThreads / lanes, rows)),
        slices(
            static_cast<int>(std::clamp<int64_t>(blocks / samples / across, 1, ceil_div(rows, levels * kInFlight)))) {}

  Grid grid() const { return {static_cast<unsigned>(samples * slices * across), dim3(lanes, levels)}; }
  __device__ int part() const { return blockIdx.x / across; }
  __device__ int sample() const { return part() / slices; }
  __device__ int channel() const { return (blockIdx.x % across * lanes + threadIdx.x) * kPackSize; }

  // Calls load(slot, offset) for a round of this thread's packs, and then use(slot, offset).
  template <class Slot, class Load, class Use>
  __device__ __forceinline__ void each(Load load, Use use) const {
    for (int top = part() % slices * levels * kInFlight + threadIdx.y; top < rows; top += slices * levels * kInFlight) {
      const int64_t first = (int64_t{sample()} * rows + top) * width + channel();
      Slot slots[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (top + k * levels < rows) load(slots[k], first + k * levels * width);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (top + k * levels < rows) use(slots[k], first + k * levels * width);
      }
    }
  }

  int samples, width, rows, across, lanes, levels, slices;
};

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 3)
    scale_kernel(SampleWalk walk, const T* x, const T* gain, const T* shift, float share, T* out, bool watches,
                 MapWatch watch, OverflowFlag flag) {
  await_inputs();
  if (walk.channel() >= walk.width) return;
  const int own = walk.sample() * walk.width + walk.channel();
  const Eight gains = widen(load_pack<kPackSize>(gain + own));
  Eight shifts = shift != nullptr ? widen(load_pack<kPackSize>(shift + own)) : Eight{};
  for (int i = 0; i < kPackSize; ++i) shifts[i] *= share;
  shifts = widen(narrow<T>(shifts));
  walk.each<Pack<T, kPackSize>>([&](auto& slot, int64_t offset) { slot = load_pack<kPackSize>(x + offset); },
                                [&](auto& slot, int64_t offset) {
                                  const Eight given = widen(slot);
                                  Eight values;
#pragma unroll
                                  for (int i = 0; i < kPackSize; ++i) values[i] = __fmul_rn(given[i], gains[i]);
                                  values = widen(narrow<T>(values));
                                  // A product is finite only if both its factors are.
                                  if (watches && !are_finite(values)) {
#pragma unroll
                                    for (int i = 0; i < kPackSize; ++i)
                                      flag.raise_if(watch.sees(given[i], gains[i], values[i]));
                                  }
#pragma unroll
                                  for (int i = 0; i < kPackSize; ++i) values[i] += shift != nullptr ? shifts[i] : -0.0F;
                                  store_pack(out + offset, narrow<T>(values));
                                });
}

// It writes a row of `out` for each slice.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, 3)
    sum_kernel(SampleWalk walk, const T* x, const T* other, float factor, DeviceElements out) {
  __shared__ Eight of_thread[kBlockThreads];
  struct Slot {
    Pack<T, kPackSize> x, other;
  };
  Eight sums{};
  await_inputs();
  if (walk.channel() < walk.width) {
    walk.each<Slot>(
        [&](Slot& slot, int64_t offset) {
          slot.x = load_pack<kPackSize>(x + offset);
          if (other != nullptr) slot.other = load_pack<kPackSize>(other + offset);
        },
        [&](Slot& slot, int64_t) {
          Eight values = widen(slot.x);
          if (other != nullptr) {
            const Eight others = widen(slot.other);
#pragma unroll
            for (int i = 0; i < kPackSize; ++i) values[i] *= others[i];
            values = widen(narrow<T>(values));
          }
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) sums[i] += values[i];
        });
  }
  const int thread = threadIdx.y * walk.lanes + threadIdx.x;
  of_thread[thread] = sums;
  __syncthreads();
  const int first = blockIdx.x % walk.across * walk.lanes * kPackSize;
  for (int i = thread; i < walk.lanes * kPackSize && first + i < walk.width; i += walk.lanes * walk.levels) {
    float total = 0;
    for (int level = 0; level < walk.levels; ++level)
      total += of_thread[level * walk.lanes + i / kPackSize][i % kPackSize];
    out.set(int64_t{walk.part()} * walk.width + first + i, total * factor);
  }
}

}  // namespace

void scale_samples(Cuda, const SampleScaling& scaling, const Tensor& out) {
  const SampleWalk walk(out, 1 << 30);
  with_float_type(out.dtype(), [&]<class T>(T) {
    launch(scale_kernel<T>, walk.grid(), walk, scaling.x.data<T>(), scaling.gain.data<T>(),
           data_or_null<T>(scaling.shift), scaling.share, out.data<T>(), scaling.watch.has_value(),
           scaling.watch.value_or(MapWatch()), overflow_flag(out.device()));
  });
}

void sum_samples(Cuda cuda, const Tensor& x, const Tensor& other, float factor, const Tensor& out) {
  const SampleWalk walk(x, 8 * cuda_context().sm_count);
  const bool is_sliced = walk.slices > 1;
  const Tensor parts =
      is_sliced ? Tensor::empty({walk.samples, walk.slices, walk.width}, DType::kFloat32, x.device()) : out;
  with_float_type(x.dtype(), [&]<class T>(T) {
    launch(sum_kernel<T>, walk.grid(), walk, x.data<T>(), data_or_null<T>(other), is_sliced ? 1.0F : factor,
           DeviceElements(parts));
  });
  if (is_sliced) sum_rows(cuda, parts, out, factor, walk.samples);
}

}  // namespace mezzo
