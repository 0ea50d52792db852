#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

struct Pool2dOptions {
  Size2 size = 2;
  Size2 stride = 0;   // 0 for the window's size
  Size2 padding = 0;  // at most half the window
  // A last window may reach beyond the end.
  bool ceil_mode = false;
  // For the mean: padding counts as zeros.
  bool count_include_pad = true;
};

// Over [batch, height, width, channels]. A NaN in a window is its maximum.
Tensor max_pool2d(const Tensor& x, const Pool2dOptions& options = {});
Tensor avg_pool2d(const Tensor& x, const Pool2dOptions& options = {});
// The mean over height and width, as [batch, channels].
Tensor global_avg_pool(const Tensor& x);

}  // namespace mezzo
