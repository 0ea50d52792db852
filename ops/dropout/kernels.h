#pragma once

#include "mezzo/framework/runtime/backend.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/tensor/draws.h"

namespace mezzo {

constexpr uint64_t next_key(uint64_t seed, DrawCounter& counter) {
  return random_bits(random_bits(seed, counter.rank), counter.next++);
}
// That, in the device's memory.
void draw_key(Cpu, uint64_t seed, const Tensor& counter, const Tensor& key);
void draw_key(Cuda, uint64_t seed, const Tensor& counter, const Tensor& key);

// The next key of the model that is running, or else of this thread.
Tensor next_draw_key(Device device);

// The mask is a function of the key, so backward needs nothing else kept.
struct DropRule {
  constexpr float factor(uint64_t key, int64_t index) const {
    const float draw = static_cast<float>(random_bits(key, run == 1 ? index : index / run) >> 40) * 0x1p-24F;
    return draw < probability ? 0 : factor_if_kept();
  }
  constexpr float factor_if_kept() const { return probability < 1 ? 1 / (1 - probability) : 0; }

  float probability;
  int64_t run;  // of elements that share a draw
};

void drop(Cpu, const Tensor& x, const Tensor& key, DropRule rule, const Tensor& out);
void drop(Cuda, const Tensor& x, const Tensor& key, DropRule rule, const Tensor& out);
// The same into a new tensor.
Tensor dropped(const Tensor& x, const Tensor& key, DropRule rule);

}  // namespace mezzo
