#include <algorithm>

#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/ops/elementwise/sample_scale.h"

namespace mezzo {

void scale_samples(Cpu, const SampleScaling& scaling, const Tensor& out) {
  const int64_t width = out.size(-1);
  const int64_t size = out.numel() / out.size(0);
  const Elements x(scaling.x);
  const Elements scale(scaling.scale);
  const Elements bias(scaling.bias);
  const Elements result(out);
  const OverflowFlag flag = overflow_flag(out.device());
  parallel_for(out.size(0), 1, [&](int64_t sample, int64_t) {
    const std::vector<float> gains = scale.read(sample * width, width);
    std::vector<float> shifts = bias ? bias.read(sample * width, width) : std::vector<float>();
    for (float& value : shifts) value *= scaling.share;
    result.round(shifts);
    std::vector<float> given(width);
    std::vector<float> values(width);
    for (int64_t offset = sample * size; offset < (sample + 1) * size; offset += width) {
      x.read(offset, given);
      std::ranges::transform(given, gains, values.begin(), std::multiplies());
      result.round(values);
      // A product is finite only if both its factors are.
      if (const std::optional<MapWatch>& watch = scaling.watch; watch && !are_finite(values)) {
        for (int64_t i = 0; i < width; ++i) flag.raise_if(watch->sees(given[i], gains[i], values[i]));
      }
      std::ranges::transform(values, shifts, values.begin(), std::plus());
      result.write(offset, values);
    }
  });
}

void sum_samples(Cpu, const Tensor& x, const Tensor& other, float factor, const Tensor& out) {
  const int64_t width = x.size(-1);
  const int64_t size = x.numel() / x.size(0);
  const Elements first(x);
  const Elements second(other);
  const Elements result(out);
  parallel_for(x.size(0), 1, [&](int64_t sample, int64_t) {
    std::vector<float> sums(width);
    std::vector<float> values(width);
    std::vector<float> others(width);
    for (int64_t offset = sample * size; offset < (sample + 1) * size; offset += width) {
      first.read(offset, values);
      if (second) {
        second.read(offset, others);
        std::ranges::transform(values, others, values.begin(), std::multiplies());
        first.round(values);
      }
      std::ranges::transform(sums, values, sums.begin(), std::plus());
    }
    for (float& sum : sums) sum *= factor;
    result.write(sample * width, sums);
  });
}

}  // namespace mezzo
