#pragma once

#include <limits>
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/trace/trace.h"
#include "mezzo/ops/softmax/softmax.h"

namespace mezzo::onnx_form {

inline Trace::Value over_rows(Trace& trace, const Tensor&, Op op, const Tensor& logits) {
  return trace.add(op == Op::kSoftmax ? "Softmax" : "LogSoftmax", {trace.of(logits)});
}

// `hidden` is empty, or true where a position is hidden already. A row that is hidden throughout gives zeros.
inline Trace::Name softmax_under(Trace& trace, Trace::Name scores, const Tensor& mask, Trace::Name hidden = "") {
  if (mask.defined()) {
    const Trace::Name masked = trace.add("LessOrEqual", {trace.of(mask), trace.number(kMasked)});
    hidden = hidden.empty() ? masked : trace.add("Or", {hidden, masked});
    scores = trace.add("Add", {scores, trace.of(mask)});
  }
  if (!hidden.empty())
    scores = trace.add("Where", {hidden, trace.number(std::numeric_limits<float>::lowest()), scores});
  const Trace::Name weights = trace.add("Softmax", {scores});
  return mask.defined() ? trace.add("Where", {hidden, trace.number(0), weights}) : weights;
}

inline Trace::Value masked_softmax(Trace& trace, const Tensor&, const Tensor& logits, const Tensor& mask) {
  return softmax_under(trace, trace.of(logits), mask);
}

}  // namespace mezzo::onnx_form
