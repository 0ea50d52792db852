#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

struct Pool2dOptions {
  int64_t size = 2;
  int64_t stride = 0;   // 0 for the window's size
  int64_t padding = 0;  // at most half the window
};

// Over [batch, height, width, channels]. A NaN in a window is its maximum. The window is at most 16 wide.
Tensor max_pool2d(const Tensor& x, const Pool2dOptions& options = {});
// Padding counts as zeros.
Tensor avg_pool2d(const Tensor& x, const Pool2dOptions& options = {});
// The mean over height and width, as [batch, channels].
Tensor global_avg_pool(const Tensor& x);

}  // namespace mezzo
