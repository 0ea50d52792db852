#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// As a padding: the output has ceil(length / stride) places. Where that takes an odd number of zeros, the odd one goes
// at the end, as in PyTorch and TensorFlow.
inline constexpr int64_t kSamePadding = INT64_MIN;

struct Conv2dOptions {
  Size2 stride = 1;
  Size2 padding = 0;
  Size2 dilation = 1;
  int64_t groups = 1;
  Tensor bias;  // optional, [out]
};

// x is [batch, height, width, in], and weight is [out, height, width, in / groups].
Tensor conv2d(const Tensor& x, const Tensor& weight, const Conv2dOptions& options = {});

// Its transpose: weight is [in, height, width, out / groups]. `output_padding`, which is below the stride, adds rows
// and columns at the end.
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Conv2dOptions& options = {},
                        Size2 output_padding = 0);

struct Conv1dOptions {
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  int64_t groups = 1;
  Tensor bias;
};

// x is [batch, steps, in]. The weights are as PyTorch's: [out, in / groups, taps], and [in, out / groups, taps].
Tensor conv1d(const Tensor& x, const Tensor& weight, const Conv1dOptions& options = {});
Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Conv1dOptions& options = {},
                        int64_t output_padding = 0);

}  // namespace mezzo
