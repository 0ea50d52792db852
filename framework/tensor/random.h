#pragma once

#include <cstdint>

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Restarts this thread's random tensors, and so the initial weights of the layers that it builds next.
void manual_seed(uint64_t seed);

// FP32 on the CPU, so that a seed gives the same model on every device.
Tensor random_uniform(Shape shape, float low = 0, float high = 1);
Tensor random_normal(Shape shape, float deviation = 1);

}  // namespace mezzo
