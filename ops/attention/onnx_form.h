#pragma once

#include <cmath>
#include <numeric>
#include "mezzo/framework/trace/trace.h"
#include "mezzo/ops/attention/attention.h"
#include "mezzo/ops/softmax/onnx_form.h"

namespace mezzo::onnx_form {

// Of one with no dropout.
inline Trace::Value attention(Trace& trace, const Tensor&, const Tensor& queries, const Tensor& keys,
                              const Tensor& values, const AttentionOptions& options) {
  const auto places = [&](const Shape& shape) {
    std::vector<float> numbers(shape[0] * shape[1]);
    std::iota(numbers.begin(), numbers.end(), 0.0F);
    return trace.of(Tensor::from_values(numbers, shape));
  };
  const float scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(keys.size(3))));
  const Trace::Name scores = trace.add("MatMul", {trace.add("Mul", {trace.of(queries), trace.number(scale)}),
                                                  trace.transpose(trace.of(keys), {0, 1, 3, 2})});
  const Trace::Name later =
      options.causal ? trace.add("Less", {places({queries.size(2), 1}), places({1, keys.size(2)})}) : "";
  return trace.add("MatMul", {softmax_under(trace, scores, options.mask, later), trace.of(values)});
}

}  // namespace mezzo::onnx_form
