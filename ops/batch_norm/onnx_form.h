#pragma once

#include "mezzo/framework/trace/trace.h"
#include "mezzo/ops/batch_norm/batch_norm.h"

namespace mezzo::onnx_form {

// Of one that uses its running statistics.
inline Trace::Value batch_norm(Trace& trace, const Tensor&, const Tensor& x, const Tensor& weight, const Tensor& bias,
                               const BatchNormOptions& options) {
  const bool is_image = x.rank() == 4;
  const auto of = [&](const Tensor& tensor) {
    return is_image ? trace.channels_first(tensor)
                    : trace.reshape(trace.of(tensor), {x.numel() / x.size(-1), x.size(-1)});
  };
  const Trace::Name y = trace.add(
      "BatchNormalization",
      {of(x), trace.of(weight), trace.of(bias), trace.of(options.running_mean), trace.of(options.running_variance)},
      {{"epsilon", options.epsilon}});
  return {is_image ? y : trace.reshape(y, x.shape()), is_image};
}

}  // namespace mezzo::onnx_form
