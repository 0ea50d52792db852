#pragma once

#include "mezzo/framework/numerics/trial.h"

namespace mezzo {

// What one run of a batch gave: the start of each model's output, and of each parameter's true gradient.
struct BatchReading {
  BatchReading(StepModels& models, const BatchLoss& loss, float loss_scale, bool in_fp32);

  std::vector<std::vector<float>> outputs;
  std::vector<std::vector<float>> gradients;
  bool is_finite = true;
  // Most of some operand lay at the very bottom of FP8's range. An output need not show that beside a large feature.
  bool has_flushed_fp8 = false;
  // How often the scale could double before a gradient that is stored in FP16 overflows.
  double headroom_bits = INFINITY;
};

// By the L2 norm. A mask's -inf in both counts for nothing.
double relative_error(const std::vector<float>& actual, const std::vector<float>& exact);
inline constexpr double kLargeActivationError = 0.25;

// For each output, each gradient, all gradients together, and the FP8 operands: whether it is too far from FP32's for
// rounding to explain.
std::vector<bool> large_gaps(const BatchReading& own, const BatchReading& exact);

}  // namespace mezzo
