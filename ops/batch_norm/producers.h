#pragma once

#include "mezzo/framework/tensor/deferred.h"
#include "mezzo/ops/batch_norm/kernels.h"

namespace mezzo {

// Recipes that can take batch norm's sums while they write their result, which saves reading it again.

class MomentsProducer : public Deferred {
 public:
  // As sum_moments(compute()).
  virtual WithSums compute_with_moments() const = 0;
};

class GatedProducer : public Deferred {
 public:
  // As gate_and_sum(compute(), gate).
  virtual WithSums compute_gated(const Gate& gate) const = 0;
};

}  // namespace mezzo
