#pragma once

#include <span>

#include "mezzo/tests/support/parts.h"

namespace mezzo {

// Holds an expression against itself with fusion off. It gets the result of a product of that shape, as in a network.
struct FusionTrial {
  // Tensor by tensor, under each variant. In FP16 and FP8, also with inf and NaN in the input and in the seed.
  void check(const Expression& expression, std::span<const ExecutionOptions> variants, double tolerance) const;

  Device device;
  Precision precision;
  Shape shape;
  float in_input = 1;
  float in_seed = 1;
};

}  // namespace mezzo
