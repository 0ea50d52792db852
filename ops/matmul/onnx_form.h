#pragma once

#include "mezzo/framework/trace/trace.h"

namespace mezzo::onnx_form {

inline Trace::Value matmul(Trace& trace, const Tensor&, const Tensor& a, const Tensor& b) {
  return trace.add("MatMul", {trace.of(a), trace.of(b)});
}

inline Trace::Value linear(Trace& trace, const Tensor&, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  std::vector inputs = {trace.of(x), trace.of(weight)};
  if (bias.defined()) inputs.push_back(trace.of(bias));
  if (x.rank() == 2) return trace.add("Gemm", inputs, {{"transB", int64_t{1}}});
  const Trace::Name product = trace.add("MatMul", {inputs[0], trace.transpose(inputs[1], {1, 0})});
  return bias.defined() ? trace.add("Add", {product, inputs[2]}) : product;
}

}  // namespace mezzo::onnx_form
