#pragma once

#include "mezzo/framework/kernels/op.h"
#include "mezzo/ops/resample/taps.h"

namespace mezzo {

// A pool over [batch, ..., channels], with any windows along each axis between.
Tensor pool_windows(Op op, const Tensor& x, const std::vector<Windows>& windows, bool counts_padding);

}  // namespace mezzo
