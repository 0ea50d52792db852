#pragma once

#include <cmath>

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/ops/elementwise/epilogue.h"

namespace mezzo {

// The rows of the FP32 table [kCoefficientRows, channels] that describes a normalisation.
enum Coefficient : uint8_t { kMean, kScale, kBias, kInverseDeviation, kCoefficientRows };

// The mean is taken off first, so that a constant channel gives the bias exactly.
MEZZO_PORTABLE float normalized(float x, float mean, float scale, float bias) { return fmaf(x - mean, scale, bias); }

// The sums are of x and of its square.
WithSums sum_moments(Cpu, const Tensor& x);
WithSums sum_moments(Cuda, const Tensor& x);

struct Statistics {
  WithSums x;  // with no sums, the running statistics are used
  Tensor weight;
  Tensor bias;
  Tensor running_mean;
  Tensor running_variance;
  float momentum;
  float epsilon;
  // Optional: gets each channel's Moments. x may then be the last channels alone, if this has those before them.
  Tensor moments;
};
// Returns the coefficients, and updates the running statistics. One that would not be finite raises the overflow flag.
Tensor finish_statistics(Cpu, const Statistics& statistics);
Tensor finish_statistics(Cuda, const Statistics& statistics);

// relu(drop(norm(x)) + norm(addend)) or activation(norm(x)), rounded and watched for overflow wherever the separate ops
// would store.
struct Normalization {
  Tensor x;
  Tensor coefficients;
  Tensor addend;
  Tensor addend_coefficients;  // undefined if the addend is taken as it is
  bool relu;
  bool addend_may_mask;  // its inf is no overflow
  SampleDrop drop;
  std::optional<Op> activation;  // for halves in whole packs
};
struct Normalized {
  Tensor values;
  Tensor mask;  // where a ReLU after an addend is open, in the back end's own layout
};
// On a GPU, a kernel of ours must have been queued since x was, as finish_statistics() does.
Normalized normalize(Cpu, const Normalization& normalization);
Normalized normalize(Cuda, const Normalization& normalization);

// A product, so that a gradient which overflowed stays in sight behind a ReLU that is shut.
MEZZO_PORTABLE float gated(float g, bool is_open) { return is_open ? g : g * 0; }

// Returns g, with the sums of g and of g * (x - mean).
WithSums run_backward_epilogue(Cpu, const Tensor& dy, const BackwardEpilogue& epilogue);
WithSums run_backward_epilogue(Cuda, const Tensor& dy, const BackwardEpilogue& epilogue);

// g's sums for the gradient that passes the drop.
Tensor sums_behind_drop(Cpu, const WithSums& g, const BackwardEpilogue& epilogue, const SampleDrop& drop);
Tensor sums_behind_drop(Cuda, const WithSums& g, const BackwardEpilogue& epilogue, const SampleDrop& drop);

// The rows of the FP32 table [kTermRows, channels] that carries the gradient's path through the batch's statistics.
enum Term : uint8_t { kThroughMean, kThroughVariance, kTermRows };

struct GradientSums {
  Tensor partial_sums;
  Tensor coefficients;
  double share;  // of one row in the statistics; 0 if they were the running ones
  // To be filled in.
  Tensor of_weight;
  Tensor of_bias;
  Tensor terms;
};
void finish_gradient_sums(Cpu, const GradientSums& sums);
void finish_gradient_sums(Cuda, const GradientSums& sums);

// It finishes the sums too.
Tensor norm_input_gradient(Cpu, const Tensor& g, const BackwardEpilogue& epilogue, const GradientSums& sums,
                           const SampleDrop& drop);
Tensor norm_input_gradient(Cuda, const Tensor& g, const BackwardEpilogue& epilogue, const GradientSums& sums,
                           const SampleDrop& drop);

MEZZO_PORTABLE float input_gradient(float g, float centred_x, float scale, float through_mean, float through_variance) {
  return scale * (g - fmaf(centred_x, through_variance, through_mean));
}

}  // namespace mezzo
