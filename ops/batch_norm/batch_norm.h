#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

struct BatchNormOptions {
  // Normalise by the batch's statistics and update the running ones. Otherwise normalise by the running ones.
  bool training = true;
  // FP32 vectors; optional in training. Statistics that are not finite never reach them.
  Tensor running_mean;
  Tensor running_variance;
  float momentum = 0.1F;
  float epsilon = 1e-5F;
};

// Normalises each channel, the last axis, over all other axes. `weight` and `bias` are FP32 vectors.
Tensor batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, const BatchNormOptions& options = {});

}  // namespace mezzo
