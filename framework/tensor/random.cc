#include "mezzo/framework/tensor/random.h"

#include <cmath>
#include <map>
#include <numbers>
#include <utility>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/draws.h"

namespace mezzo {
namespace {

struct OwnCounters : std::map<int, Tensor> {};

// In [0, 1), from the low 24 bits.
float unit(uint64_t bits) { return static_cast<float>(bits & 0xFFFFFF) * 0x1p-24F; }

template <class FromBits>
Tensor draw(Shape shape, FromBits from_bits) {
  forbid_in_capture("drawing random numbers on the host");
  Tensor tensor = Tensor::empty(std::move(shape));
  const uint64_t key = random_bits(random_state().seed, random_state().tensors_drawn++);
  if (thread_context().draws_zeros) {
    tensor.fill(0);
    return tensor;
  }
  auto* values = tensor.data<float>();
  parallel_for(tensor.numel(), 1 << 14, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) values[i] = from_bits(random_bits(key, i));
  });
  return tensor;
}

}  // namespace

RandomState& random_state() { return thread_context().kept<RandomState>(); }

void manual_seed(uint64_t seed) {
  random_state() = {seed};
  for (const auto& [index, counter] : thread_context().kept<OwnCounters>()) {
    if (counter.defined()) counter.fill(0);
  }
}

Draws draws_on(Device device) {
  const Draws* of_model = thread_context().draws;
  if (of_model != nullptr && of_model->counter.device() == device) return *of_model;
  Tensor& counter = thread_context().kept<OwnCounters>()[device.index()];
  if (!counter.defined()) counter = new_draw_counter(device);
  return {random_state().seed, counter};
}

Tensor random_uniform(Shape shape, float low, float high) {
  return draw(std::move(shape), [=](uint64_t bits) { return low + (high - low) * unit(bits); });
}

Tensor random_normal(Shape shape, float deviation) {
  return draw(std::move(shape), [=](uint64_t bits) {  // Box-Muller
    return deviation * std::sqrt(-2 * std::log(1 - unit(bits))) *
           std::cos(2 * std::numbers::pi_v<float> * unit(bits >> 32));
  });
}

}  // namespace mezzo
