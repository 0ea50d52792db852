#pragma once

#include "mezzo/ops/batch_norm/kernels.h"
#include "mezzo/ops/elementwise/sample_scale.h"

namespace mezzo {

// For a backward epilogue of halves that has an activation or finds its ReLU from x, and nothing else. The first two
// are scale_samples() and sum_samples() on the activation, and raise the overflow flag as normalize() does.
void scale_activated_samples(Cuda, const BackwardEpilogue& epilogue, const SampleScaling& scaling, const Tensor& out);
void sum_activated_samples(Cuda, const BackwardEpilogue& epilogue, const Tensor& other, float factor,
                           const Tensor& out);
WithSums scale_samples_through_epilogue(Cuda, const SampleScaling& dy, const BackwardEpilogue& epilogue);

}  // namespace mezzo
