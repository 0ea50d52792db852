#include "mezzo/ops/dropout/dropout.h"

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/light_ops.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/draws.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/ops/dropout/calls.h"
#include "mezzo/ops/dropout/weight_drop.h"

namespace mezzo {

namespace {

// It draws as attention does, so that it drops the same weights whether or not it runs as a part of that op.
Tensor drop_weights(const Tensor& x, const WeightDropTask& task) {
  const LinearMap drop = [task](const Tensor& each) {
    const auto factors = make_node(task, task.shape, DType::kFloat32, each.device(), {Laziness::kAnyOps});
    return pointwise(Op::kMultiply, each, add_node(factors), each.dtype());
  };
  return record(name_of(Op::kDropout), OverflowCheck::kSpreads, settled(drop(x), {x}), {x},
                [drop](Gradients& gradients) { gradients.set_linear(0, drop, drop); });
}

// Runs of `run` neighbouring elements share a draw.
Tensor drop_runs(Op op, const Tensor& input, float probability, int64_t run) {
  if (probability != 0 && is_graph_read())
    return as_node({name_of(op), {input}, attributes_of_draw(probability, input.device())},
                   [&] { return drop_runs(op, input, probability, run); });
  const OpTypes types = types_for(op, {input});
  require(probability >= 0 && probability <= 1, "{}: the probability must be from 0 to 1, not {}", name_of(op),
          probability);
  if (probability == 0 || input.numel() == 0) return input;
  const Tensor key = next_draw_key(input.device());
  const Tensor x = cast(input, types.input);
  if (Tensor result = op == Op::kDropPath ? fused(DropPathCall{x, {key, probability}}) : Tensor(); result.defined())
    return result;
  if (op == Op::kDropout && x.impl().provenance.is_softmax && (x.rank() == 3 || x.rank() == 4) && probability < 1)
    return drop_weights(x, {key, probability, x.shape()});
  return drop_on_tape(op, x, key, {probability, run});
}

}  // namespace

Tensor WeightDropTask::compute() const {
  Tensor factors = Tensor::empty(shape, DType::kFloat32, key.device());
  const Tensor by_head = shape.size() == 4 ? factors : factors.alias({shape[0], 1, shape[1], shape[2]});
  dispatch(key.device(), [&](auto backend) { weight_drop_factors(backend, key, probability, by_head); });
  return factors;
}

Tensor drop_on_tape(Op op, const Tensor& x, const Tensor& key, DropRule rule) {
  return record(name_of(op), OverflowCheck::kSpreads, settled(dropped(x, key, rule), {x}), {x},
                [key, rule](Gradients& gradients) {
                  const LinearMap drop = [key, rule](const Tensor& each) { return dropped(each, key, rule); };
                  gradients.set_linear(0, drop, drop);
                });
}

Tensor dropout(const Tensor& input, float probability) { return drop_runs(Op::kDropout, input, probability, 1); }

Tensor drop_path(const Tensor& input, float probability) {
  require(input.rank() >= 1, "drop_path: the input must be [batch, ...], not a scalar");
  return drop_runs(Op::kDropPath, input, probability, input.numel() / std::max<int64_t>(input.size(0), 1));
}

}  // namespace mezzo
