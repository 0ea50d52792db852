#pragma once

#include <optional>

#include "mezzo/framework/kernels/rules.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// An operand that is shorter than `out` repeats.
struct Map {
  MapRule rule;
  Tensor a;
  Tensor b;
  Tensor third;  // c for a value, and dy for a gradient
  Tensor out;
  std::optional<MapWatch> watch;
  // With a key, b is dropout's factor.
  Tensor key;
  DropRule drop{};
};

// Computes in FP32 and rounds once.
void map_elements(Cpu, const Map& map);
void map_elements(Cuda, const Map& map);

}  // namespace mezzo
