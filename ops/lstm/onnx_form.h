#pragma once

#include "mezzo/framework/trace/trace.h"
#include "mezzo/ops/lstm/lstm.h"

namespace mezzo::onnx_form {

// It runs the op too, since that has three results.
inline LstmResult traced_lstm(const Tensor& x, const LstmWeights& weights, const LstmState& first) {
  Trace& trace = *thread_context().trace;
  const Untraced inside;
  LstmResult result = lstm(x, weights, first);
  const int64_t hidden = weights.of_hidden.size(1);
  // ONNX's gates are input, output, forget and cell.
  const auto reordered = [&](const Tensor& weight, const Shape& shape) {
    return trace.reshape(trace.add("Gather", {trace.reshape(trace.of(weight), {4, -1}), trace.sizes({0, 3, 1, 2})}),
                         shape);
  };
  const auto state = [&](const Tensor& given) {
    return given.defined() ? trace.reshape(trace.of(given), {1, x.size(0), hidden}) : "";
  };
  const Trace::Name biases =
      !weights.bias.defined()
          ? ""
          : trace.add("Concat", {reordered(weights.bias, {1, -1}), trace.of(Tensor::zeros({1, 4 * hidden}))},
                      {{"axis", int64_t{1}}});
  const std::vector<Trace::Name> outputs = trace.add_with_outputs(
      3, "LSTM",
      {trace.transpose(trace.of(x), {1, 0, 2}), reordered(weights.of_input, {1, 4 * hidden, -1}),
       reordered(weights.of_hidden, {1, 4 * hidden, -1}), biases, "", state(first.hidden), state(first.cell)},
      {{"hidden_size", hidden}});
  trace.bind(result.output, trace.reshape(trace.transpose(outputs[0], {2, 0, 1, 3}), result.output.shape()));
  trace.bind(result.last.hidden, trace.reshape(outputs[1], result.last.hidden.shape()));
  trace.bind(result.last.cell, trace.reshape(outputs[2], result.last.cell.shape()));
  return result;
}

}  // namespace mezzo::onnx_form
