#pragma once

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/trace/trace.h"

namespace mezzo::onnx_form {

inline Trace::Value reduce_all(Trace& trace, const Tensor&, Op op, const Tensor& x) {
  return trace.add(op == Op::kSum ? "ReduceSum" : "ReduceMean", {trace.of(x)}, {{"keepdims", int64_t{0}}});
}

inline Trace::Value reduce_along(Trace& trace, const Tensor&, Op op, const Tensor& x, int axis, bool keep_axis) {
  if (op == Op::kSum)
    return trace.add("ReduceSum", {trace.of(x), trace.sizes({axis})}, {{"keepdims", int64_t{keep_axis}}});
  return trace.add(op == Op::kMean ? "ReduceMean" : "ReduceMax", {trace.of(x)},
                   {{"axes", Shape{axis}}, {"keepdims", int64_t{keep_axis}}});
}

inline Trace::Value max_along(Trace& trace, const Tensor& y, const Tensor& x, int axis, bool keep_axis) {
  return reduce_along(trace, y, Op::kMax, x, axis, keep_axis);
}

inline Trace::Value argmax(Trace& trace, const Tensor&, const Tensor& x, int axis, bool keep_axis) {
  return trace.cast(trace.add("ArgMax", {trace.of(x)}, {{"axis", int64_t{axis}}, {"keepdims", int64_t{keep_axis}}}),
                    Trace::kInt32);
}

}  // namespace mezzo::onnx_form
