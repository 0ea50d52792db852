// The kernels of sample_gain.h. Each reads x through a Source, whose Reader makes the values of one pack of channels
// from what is stored.

#pragma once

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/ops/elementwise/epilogue.cuh"
#include "mezzo/ops/elementwise/fetched.cuh"
#include "mezzo/ops/elementwise/sample_scale.h"

namespace mezzo {

// A block takes some packs of channels in a slice of one sample's rows. threadIdx.x picks the pack.
struct SampleWalk {
  static constexpr int kInFlight = 4;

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

  // Calls load(slot, place) for a round of this thread's packs, and then use(slot, offset).
  template <class Slot, class Load, class Use>
  __device__ __forceinline__ void each(Load load, Use use) const {
    for (int top = part() % slices * levels * kInFlight + threadIdx.y; top < rows; top += slices * levels * kInFlight) {
      const int64_t first = (int64_t{sample()} * rows + top) * width + channel();
      Slot slots[kInFlight] = {};
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (top + k * levels < rows)
          load(slots[k], PackPlace{first + k * levels * width, static_cast<int>(sample() * rows + top + k * levels)});
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (top + k * levels < rows) use(slots[k], first + k * levels * width);
      }
    }
  }

  // Adds up the block's sums in a fixed order, and calls put(channel, total).
  template <class Put>
  __device__ __forceinline__ void add_up(const Eight& sums, Put put) const {
    __shared__ Eight of_thread[kBlockThreads];
    const int thread = threadIdx.y * lanes + threadIdx.x;
    of_thread[thread] = sums;
    __syncthreads();
    const int first = blockIdx.x % across * lanes * kPackSize;
    for (int i = thread; i < lanes * kPackSize && first + i < width; i += lanes * levels) {
      float total = 0;
      for (int level = 0; level < levels; ++level) total += of_thread[level * lanes + i / kPackSize][i % kPackSize];
      put(first + i, total);
    }
  }

  int samples, width, rows, across, lanes, levels, slices;
};

inline SampleWalk walk_for_sums(const Tensor& x) { return {x, 8 * cuda_context().sm_count}; }

template <class T>
struct DeviceScaling {
  explicit DeviceScaling(const SampleScaling& scaling)
      : scale(scaling.scale.data<T>()), bias(data_or_null<T>(scaling.bias)), share(scaling.share) {}

  const T* scale;
  const T* bias;
  float share;
};

// Those of one thread.
template <class T>
class SampleFactors {
 public:
  __device__ __forceinline__ SampleFactors(const DeviceScaling<T>& scaling, const SampleWalk& walk) {
    const int own = walk.sample() * walk.width + walk.channel();
    gains = widen(load_pack<kPackSize>(scaling.scale + own));
    if (scaling.bias != nullptr) shifts_ = widen(load_pack<kPackSize>(scaling.bias + own));
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) shifts_[i] = scaling.bias != nullptr ? shifts_[i] * scaling.share : -0.0F;
    shifts_ = widen(narrow<T>(shifts_));
  }

  __device__ __forceinline__ Eight product(Eight values) const {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) values[i] = __fmul_rn(values[i], gains[i]);
    return widen(narrow<T>(values));
  }
  __device__ __forceinline__ Pack<T, kPackSize> shifted(Eight values) const {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) values[i] += shifts_[i];
    return narrow<T>(values);
  }

  Eight gains;

 private:
  Eight shifts_{};
};

template <class T, class Source>
__global__ void __launch_bounds__(kBlockThreads, 3)
    scale_samples_kernel(SampleWalk walk, const T* x, Source source, DeviceScaling<T> scaling, T* out, bool watches,
                         MapWatch watch, OverflowFlag flag) {
  await_inputs();
  if (walk.channel() >= walk.width) return;
  const typename Source::Reader read(source, walk);
  const SampleFactors<T> factors(scaling, walk);
  walk.each<Fetched<T, kPackSize>>([&](auto& slot, int64_t offset) { slot.load(x + offset); },
                                   [&](auto& slot, int64_t offset) {
                                     const Eight given = read(slot.pack());
                                     const Eight values = factors.product(given);
                                     // A product is finite only if both its factors are.
                                     if (watches && !are_finite(values)) {
#pragma unroll
                                       for (int i = 0; i < kPackSize; ++i)
                                         flag.raise_if(watch.sees(given[i], factors.gains[i], values[i]));
                                     }
                                     store_pack(out + offset, factors.shifted(values));
                                   });
}

// It writes a row of `out` for each slice.
template <class T, class Source>
__global__ void __launch_bounds__(kBlockThreads, 3)
    sum_samples_kernel(SampleWalk walk, const T* x, Source source, const T* other, float factor, DeviceElements out) {
  struct Slot {
    Fetched<T, kPackSize> x, other;
  };
  Eight sums{};
  await_inputs();
  if (walk.channel() < walk.width) {
    const typename Source::Reader read(source, walk);
    walk.each<Slot>(
        [&](Slot& slot, int64_t offset) {
          slot.x.load(x + offset);
          if (other != nullptr) slot.other.load(other + offset);
        },
        [&](Slot& slot, int64_t) {
          Eight values = read(slot.x.pack());
          if (other != nullptr) {
            const Eight others = widen(slot.other.pack());
#pragma unroll
            for (int i = 0; i < kPackSize; ++i) values[i] *= others[i];
            values = widen(narrow<T>(values));
          }
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) sums[i] += values[i];
        });
  }
  walk.add_up(sums,
              [&](int channel, float total) { out.set(int64_t{walk.part()} * walk.width + channel, total * factor); });
}

template <class T, class Source>
void launch_scaling(const Tensor& stored, const Source& source, const SampleScaling& scaling, const Tensor& out) {
  const SampleWalk walk(out, 1 << 30);
  launch(scale_samples_kernel<T, Source>, walk.grid(), walk, stored.data<T>(), source, DeviceScaling<T>(scaling),
         out.data<T>(), scaling.watch.has_value(), scaling.watch.value_or(MapWatch()), overflow_flag(out.device()));
}

template <class T, class Source>
void launch_sums(const Tensor& stored, const Source& source, const Tensor& other, float factor, const Tensor& out) {
  const SampleWalk walk = walk_for_sums(stored);
  const bool is_sliced = walk.slices > 1;
  const Tensor parts =
      is_sliced ? Tensor::empty({walk.samples, walk.slices, walk.width}, DType::kFloat32, out.device()) : out;
  launch(sum_samples_kernel<T, Source>, walk.grid(), walk, stored.data<T>(), source, data_or_null<T>(other),
         is_sliced ? 1.0F : factor, DeviceElements(parts));
  if (is_sliced) sum_rows(Cuda{}, parts, out, factor, walk.samples);
}

}  // namespace mezzo
