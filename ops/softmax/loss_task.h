#pragma once

#include <memory>

#include "mezzo/ops/softmax/loss_kernels.h"

namespace mezzo {

// The gradient of a cross-entropy's logits. Its pass also gives the loss, if that is still pending.
struct LogitsGradientTask {
  Tensor compute() const;
  // In place of that: E5M2 bytes at the start of each row of the logits, which are then gone, and their inverse scale.
  bool can_cast() const;
  std::pair<Tensor, Tensor> cast_in_place() const;

  std::shared_ptr<const CrossEntropy> problem;
  Tensor loss;
  Tensor dy;
  mutable bool is_spent = false;
};

}  // namespace mezzo
