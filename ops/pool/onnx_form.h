#pragma once

#include "mezzo/framework/trace/trace.h"
#include "mezzo/ops/pool/pool.h"

namespace mezzo::onnx_form {

inline Trace::Attributes window_of(const Pool2dOptions& options) {
  return {{"kernel_shape", Shape(2, options.size)},
          {"strides", Shape(2, options.stride > 0 ? options.stride : options.size)},
          {"pads", Shape(4, options.padding)}};
}

inline Trace::Value max_pool2d(Trace& trace, const Tensor&, const Tensor& x, const Pool2dOptions& options) {
  return {trace.add("MaxPool", {trace.channels_first(x)}, window_of(options)), true};
}

inline Trace::Value avg_pool2d(Trace& trace, const Tensor&, const Tensor& x, const Pool2dOptions& options) {
  Trace::Attributes attributes = window_of(options);
  attributes["count_include_pad"] = int64_t{1};
  return {trace.add("AveragePool", {trace.channels_first(x)}, attributes), true};
}

inline Trace::Value global_avg_pool(Trace& trace, const Tensor&, const Tensor& x) {
  return trace.add("Flatten", {trace.add("GlobalAveragePool", {trace.channels_first(x)})});
}

}  // namespace mezzo::onnx_form
