#pragma once

#include <cstdint>

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Restarts this thread's random tensors, and so the initial weights of the layers that it builds next. At its to(),
// each model gets a seed of its own from this one, for its dropout masks.
void manual_seed(uint64_t seed);

// Where this thread's random tensors have got to. Assign to it to go back there.
struct RandomState {
  uint64_t seed = 0;
  uint64_t tensors_drawn = 0;
  uint64_t models_seeded = 0;
};
RandomState& random_state();

// FP32 on the CPU, so that a seed gives the same model on every device.
Tensor random_uniform(Shape shape, float low = 0, float high = 1);
Tensor random_normal(Shape shape, float deviation = 1);

// On the device, so they can be part of a captured step, and are fresh at each replay. A resumed run draws the same
// ones. The first two are FP32, and the last is int32 from `low` up to `high`.
Tensor rand(const Shape& shape, Device device);
Tensor randn(const Shape& shape, Device device);
Tensor randint(int32_t low, int32_t high, const Shape& shape, Device device);

}  // namespace mezzo
