#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/reduce/kernels.h"

namespace mezzo {

void find_maxima(Cpu, const Tensor& x, const Maxima& maxima) {
  const AxisView& view = maxima.view;
  const Tensor wide = converted(x, DType::kFloat32);
  const float* values = wide.data<float>();
  auto* places = maxima.places.data<int32_t>();
  const Elements out(maxima.values);
  parallel_for(maxima.places.numel(), ceil_div(Elements::kChunk, view.length), [&](int64_t begin, int64_t end) {
    for (int64_t result = begin; result < end; ++result) {
      Candidate best{values[view.offset_of(result, 0)], 0};
      for (int32_t place = 1; place < view.length; ++place) {
        if (const Candidate next{values[view.offset_of(result, place)], place}; next.beats(best)) best = next;
      }
      places[result] = best.place;
      out.write(result, {&best.value, 1});
    }
  });
}

void place_at_maxima(Cpu, const Maxima& maxima, const Tensor& out) {
  const std::vector<float> values = Elements(maxima.values).read(0, maxima.values.numel());
  const int32_t* places = maxima.places.data<int32_t>();
  std::vector<float> spread(out.numel());
  for (int64_t result = 0; result < std::ssize(values); ++result)
    spread[maxima.view.offset_of(result, places[result])] = values[result];
  Elements(out).write(0, spread);
}

}  // namespace mezzo
