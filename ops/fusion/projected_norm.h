// A pointwise convolution that widens, and the batch norm behind it, with the wide tensor between them never stored.
// With X the input's pixels as rows, W the filters and C the covariance of X's channels:
//   - the product's means are W mean(X), and its variances the diagonal of W C W';
//   - all that backward needs of the product follows from A = g'X and W C;
//   - the dgrad is one product, of g and X side by side with two small matrices, one above the other.

#pragma once

#include "mezzo/ops/conv/kernels.h"

namespace mezzo {

// The kernels take channels in whole tiles, and no more than these.
inline constexpr int64_t kProjectionTile = 64;
inline constexpr int64_t kMaxProjectionIn = 512;
inline constexpr int64_t kMaxProjectionOut = 2048;

// FP32: [in] and [in, in].
struct Covariance {
  Tensor means;
  Tensor matrix;
};
Covariance measure_covariance(Cuda, const Tensor& x);

struct Projection {
  ConvTask task;  // the forward pass at stride 1, with the norm's coefficients
  Tensor means;
  Tensor filtered_covariance;  // W C
};
// Fills in the coefficients and W C, and updates the running statistics as finish_statistics() does.
void finish_projected_statistics(Cuda, const Projection& projection, const Tensor& covariance,
                                 const Statistics& statistics);

// From g and the sums, of which it reads the first kind alone. It fills in the rest of `sums`, and returns the filters'
// gradient.
Tensor projected_filter_gradient(Cuda, const Projection& projection, const Tensor& g, const GradientSums& sums);

// Fills in the weight, [out + in, 1, 1, in], and the coefficients of the input gradient's task.
void prepare_projected_input_gradient(Cuda, const Projection& projection, const Tensor& terms, const ConvTask& task);

}  // namespace mezzo
