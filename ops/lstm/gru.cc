#include "mezzo/ops/lstm/gru.h"

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/index/rearrange.h"
#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

GruResult gru(const Tensor& x, const GruWeights& weights, const Tensor& first) {
  require(
      x.rank() == 3 && x.size(1) > 0 && weights.of_hidden.rank() == 2 &&
          weights.of_hidden.size(0) == 3 * weights.of_hidden.size(1) &&
          weights.of_input.shape() == Shape{weights.of_hidden.size(0), x.size(2)},
      "gru: the input {} and weights {} and {} must be [batch, steps, in], [3 * hidden, in] and [3 * hidden, hidden]",
      x.shape(), weights.of_input.shape(), weights.of_hidden.shape());
  const Shape state{x.size(0), weights.of_hidden.size(1)};
  require(!first.defined() || first.shape() == state, "gru: the first state must have shape {}", state);
  Tensor hidden = first.defined() ? cast(first, DType::kFloat32) : Tensor::zeros(state, DType::kFloat32, x.device());
  const Tensor projected = linear(x, weights.of_input, weights.input_bias);
  std::vector<Tensor> outputs;
  for (int64_t step = 0; step < x.size(1); ++step) {
    const std::vector<Tensor> given = split(select(projected, 1, step), state[1], 1);
    const std::vector<Tensor> own = split(linear(hidden, weights.of_hidden, weights.hidden_bias), state[1], 1);
    const Tensor candidate = tanh(given[2] + sigmoid(given[0] + own[0]) * own[2]);
    hidden = candidate + sigmoid(given[1] + own[1]) * (hidden - candidate);
    outputs.push_back(hidden);
  }
  return {stack(outputs, 1), hidden};
}

}  // namespace mezzo
