#pragma once

#include <cmath>
#include <numeric>
#include "mezzo/framework/trace/trace.h"
#include "mezzo/ops/attention/attention.h"
#include "mezzo/ops/softmax/onnx_form.h"

namespace mezzo::onnx_form {

// Of one with no dropout, and as many heads of keys as of queries.
inline Trace::Value attention(Trace& trace, const Tensor&, const Tensor& queries, const Tensor& keys,
                              const Tensor& values, const AttentionOptions& options) {
  const auto places = [&](const Shape& shape, int64_t first) {
    std::vector<float> numbers(shape[0] * shape[1]);
    std::iota(numbers.begin(), numbers.end(), static_cast<float>(first));
    return trace.of(Tensor::from_values(numbers, shape));
  };
  const float scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(keys.size(3))));
  const Trace::Name scores = trace.add("MatMul", {trace.add("Mul", {trace.of(queries), trace.number(scale)}),
                                                  trace.transpose(trace.of(keys), {0, 1, 3, 2})});
  const int64_t diagonal = options.lower_right ? keys.size(2) - queries.size(2) : 0;
  const Trace::Name later =
      options.causal ? trace.add("Less", {places({queries.size(2), 1}, diagonal), places({1, keys.size(2)}, 0)}) : "";
  // A mask makes a row that is hidden throughout give zeros.
  const Tensor mask = options.mask.defined() || diagonal >= 0 ? options.mask : Tensor::zeros({});
  return trace.add("MatMul", {softmax_under(trace, scores, mask, later), trace.of(values)});
}

}  // namespace mezzo::onnx_form
