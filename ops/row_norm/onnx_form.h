#pragma once

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/trace/trace.h"

namespace mezzo::onnx_form {

inline Trace::Name mean_over(Trace& trace, const Trace::Name& x, const Shape& axes) {
  return trace.add("ReduceMean", {x}, {{"axes", axes}});
}

inline Trace::Name over_root_mean_square(Trace& trace, const Trace::Name& x, const Shape& axes, float epsilon) {
  const Trace::Name squares = mean_over(trace, trace.add("Mul", {x, x}), axes);
  return trace.add("Div", {x, trace.add("Sqrt", {trace.add("Add", {squares, trace.number(epsilon)})})});
}

inline Trace::Name scaled_and_shifted(Trace& trace, Trace::Name x, const Tensor& weight, const Tensor& bias) {
  if (weight.defined()) x = trace.add("Mul", {x, trace.of(weight)});
  return bias.defined() ? trace.add("Add", {x, trace.of(bias)}) : x;
}

inline Trace::Value normalize(Trace& trace, const Tensor&, Op op, const Tensor& input, const Tensor& weight,
                              const Tensor& bias, float epsilon) {
  const Trace::Name x = trace.of(input);
  if (op == Op::kRmsNorm) return scaled_and_shifted(trace, over_root_mean_square(trace, x, {-1}, epsilon), weight, {});
  if (op == Op::kL2Normalize)
    return trace.add("Div",
                     {x, trace.add("Max", {trace.add("ReduceL2", {x}, {{"axes", Shape{-1}}}), trace.number(epsilon)})});
  std::vector inputs = {x, trace.of(weight.defined() ? weight : Tensor::full({input.size(-1)}, 1))};
  if (bias.defined()) inputs.push_back(trace.of(bias));
  return trace.add("LayerNormalization", inputs, {{"epsilon", epsilon}});
}

inline Trace::Value group_norm(Trace& trace, const Tensor&, const Tensor& input, int64_t groups, const Tensor& weight,
                               const Tensor& bias, float epsilon) {
  const int64_t channels = input.size(-1);
  const Trace::Name x = trace.reshape(
      trace.of(input), {input.size(0), input.numel() / input.size(0) / channels, groups, channels / groups});
  const Trace::Name y =
      over_root_mean_square(trace, trace.add("Sub", {x, mean_over(trace, x, {1, 3})}), {1, 3}, epsilon);
  return scaled_and_shifted(trace, trace.reshape(y, input.shape()), weight, bias);
}

}  // namespace mezzo::onnx_form
