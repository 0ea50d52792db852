#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// A setting for height and width; one number sets both.
struct Size2 {
  constexpr Size2(int64_t both) : height(both), width(both) {}
  constexpr Size2(int64_t of_height, int64_t of_width) : height(of_height), width(of_width) {}

  int64_t height;
  int64_t width;
};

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

}  // namespace mezzo
