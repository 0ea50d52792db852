#pragma once

#include "mezzo/framework/trace/trace.h"

namespace mezzo::onnx_form {

inline Trace::Value reshape(Trace& trace, const Tensor& y, const Tensor& x, const Shape&) {
  return trace.reshape(trace.of(x), y.shape());
}

inline Trace::Value permute(Trace& trace, const Tensor&, const Tensor& x, const std::vector<int>& order) {
  Shape axes;
  for (const int axis : order) axes.push_back(axis < 0 ? axis + x.rank() : axis);
  return trace.transpose(trace.of(x), axes);
}

inline Trace::Value slice(Trace& trace, const Tensor&, const Tensor& x, int axis, int64_t begin, int64_t end) {
  return trace.add("Slice", {trace.of(x), trace.sizes({begin}), trace.sizes({end}), trace.sizes({axis})});
}

inline Trace::Value concatenate(Trace& trace, const Tensor&, const std::vector<Tensor>& parts, int axis) {
  std::vector<Trace::Name> inputs;
  inputs.reserve(parts.size());
  for (const Tensor& part : parts) inputs.push_back(trace.of(part));
  return trace.add("Concat", inputs, {{"axis", int64_t{axis}}});
}

inline Trace::Value expand(Trace& trace, const Tensor&, const Tensor& x, const Shape& shape) {
  return trace.add("Expand", {trace.of(x), trace.sizes(shape)});
}

}  // namespace mezzo::onnx_form
