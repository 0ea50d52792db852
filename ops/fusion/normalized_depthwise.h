// A depthwise convolution of a batch norm's activation, which is never stored.

#pragma once

#include "mezzo/ops/conv/kernels.h"

namespace mezzo {

// The filter is square, of 3 or 5, and padded by half of that. The stride is 1 or 2.
struct NormalizedDepthwise {
  ConvGeometry geometry;
  Tensor x;  // the norm's input: halves in whole packs
  Tensor coefficients;
  Op activation;
  Tensor weight;
};

// With the sums of the result and of its square. It raises the overflow flag if the norm's result is not finite.
WithSums convolve_normalized(Cuda, const NormalizedDepthwise& task);

struct DepthwiseGradients {
  WithSums g;  // as from run_backward_epilogue()
  Tensor of_weight;
};
DepthwiseGradients send_back_normalized(Cuda, const NormalizedDepthwise& task, const Tensor& dy);

}  // namespace mezzo
