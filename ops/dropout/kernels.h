#pragma once

#include "mezzo/framework/graph/light_ops.h"
#include "mezzo/framework/tensor/draws.h"
#include "mezzo/framework/tensor/op_node.h"

namespace mezzo {

constexpr uint64_t next_key(uint64_t seed, DrawCounter& counter) {
  return random_bits(random_bits(seed, counter.rank), counter.next++);
}
// That, in the device's memory.
void draw_key(Cpu, uint64_t seed, const Tensor& counter, const Tensor& key);
void draw_key(Cuda, uint64_t seed, const Tensor& counter, const Tensor& key);

// The next key of the model that is running, or else of this thread.
Tensor next_draw_key(Device device);

// Of a node that drops with that probability.
Attributes attributes_of_draw(float probability, Device device);

}  // namespace mezzo
