#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/framework/tensor/pass.cuh"
#include "mezzo/ops/reduce/kernels.h"

namespace mezzo {
namespace {

// kLanes neighbouring threads share one result.
template <int kLanes>
__global__ void find_maxima_kernel(AxisView view, DeviceElements x, DeviceElements values, int32_t* places) {
  await_inputs();
  for_each_index(view.groups * view.width * kLanes, [&](int64_t thread) {
    const int64_t result = thread / kLanes;
    Candidate best{x.get(view.offset_of(result, 0)), 0};
    for (int32_t place = thread % kLanes; place < view.length; place += kLanes) {
      if (const Candidate next{x.get(view.offset_of(result, place)), place}; next.beats(best)) best = next;
    }
    for (int step = kLanes / 2; step > 0; step /= 2) {
      const Candidate other{__shfl_xor_sync(kFullWarp, best.value, step), __shfl_xor_sync(kFullWarp, best.place, step)};
      if (other.beats(best)) best = other;
    }
    if (thread % kLanes != 0) return;
    values.set(result, best.value);
    places[result] = best.place;
  });
}

__global__ void place_at_maxima_kernel(AxisView view, DeviceElements values, const int32_t* places,
                                       DeviceElements out) {
  await_inputs();
  for_each_index(view.groups * view.width,
                 [&](int64_t result) { out.set(view.offset_of(result, places[result]), values.get(result)); });
}

}  // namespace

void find_maxima(Cuda, const Tensor& x, const Maxima& maxima) {
  const bool by_warps = maxima.view.width < kWarpSize;  // or neighbouring threads would not read neighbours
  launch(by_warps ? find_maxima_kernel<kWarpSize> : find_maxima_kernel<1>,
         grid_for(maxima.places.numel() * (by_warps ? kWarpSize : 1)), maxima.view, DeviceElements(x),
         DeviceElements(maxima.values), maxima.places.data<int32_t>());
}

void place_at_maxima(Cuda, const Maxima& maxima, const Tensor& out) {
  launch(place_at_maxima_kernel, grid_for(maxima.places.numel()), maxima.view, DeviceElements(maxima.values),
         maxima.places.data<int32_t>(), DeviceElements(out));
}

MEZZO_GPU_PASS(ScanPass);

}  // namespace mezzo
