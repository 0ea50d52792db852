#pragma once

#include <cstdint>

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Restarts this thread's random tensors, and so the initial weights of the layers that it builds next. A model keeps
// the seed that holds at its to() for its dropout masks.
void manual_seed(uint64_t seed);

// Where this thread's random tensors have got to. Assign to it to go back there.
struct RandomState {
  uint64_t seed = 0;
  uint64_t tensors_drawn = 0;
};
RandomState& random_state();

// FP32 on the CPU, so that a seed gives the same model on every device.
Tensor random_uniform(Shape shape, float low = 0, float high = 1);
Tensor random_normal(Shape shape, float deviation = 1);

}  // namespace mezzo
