#pragma once

#include "mezzo/ops/batch_norm/kernels.h"
#include "mezzo/ops/pool/kernels.h"

namespace mezzo {

// A max pool of a batch norm on a GPU, with a stride of 2 and a window of 2 or 3.
//
// Normalising and ReLU keep or reverse each channel's order, so the winners can be picked among the raw values and
// normalised afterwards. Backward, batch norm's sums then need only the winners, and the large tensor is passed once.

struct NormalizedPool {
  PoolGeometry geometry;
  Tensor x;
  Tensor winners;
  BackwardEpilogue epilogue;  // its x is the winners' raw values
};
// Fills `winners` and `epilogue.x`, and returns the result.
Tensor pool_normalized(Cuda, const NormalizedPool& pooling);
// The gradient of the raw x.
Tensor unpool_normalized(Cuda, const NormalizedPool& pooling, const Tensor& g, const Tensor& terms);

}  // namespace mezzo
