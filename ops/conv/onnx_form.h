#pragma once

#include <algorithm>
#include "mezzo/framework/trace/trace.h"
#include "mezzo/ops/conv/conv.h"

namespace mezzo::onnx_form {

inline Trace::Value conv2d(Trace& trace, const Tensor& y, const Tensor& x, const Tensor& weight,
                           const Conv2dOptions& options) {
  const Shape strides{options.stride.height, options.stride.width};
  const Shape dilations{options.dilation.height, options.dilation.width};
  Shape pads{options.padding.height, options.padding.width, options.padding.height, options.padding.width};
  for (int axis = 0; axis < 2; ++axis) {
    if (pads[axis] != kSamePadding) continue;
    const int64_t covered = (y.size(axis + 1) - 1) * strides[axis] + (weight.size(axis + 1) - 1) * dilations[axis] + 1;
    const int64_t zeros = std::max<int64_t>(covered - x.size(axis + 1), 0);
    pads[axis] = zeros / 2;
    pads[axis + 2] = zeros - zeros / 2;
  }
  std::vector inputs = {trace.channels_first(x), trace.channels_first(weight)};
  if (options.bias.defined()) inputs.push_back(trace.of(options.bias));
  return {trace.add("Conv", inputs,
                    {{"kernel_shape", Shape{weight.size(1), weight.size(2)}},
                     {"strides", strides},
                     {"pads", pads},
                     {"dilations", dilations},
                     {"group", options.groups}}),
          true};
}

}  // namespace mezzo::onnx_form
