#include "mezzo/ops/softmax/softmax.h"
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/softmax/kernels.h"
#include "mezzo/ops/softmax/task.h"

namespace mezzo {

namespace {

Tensor over_rows(Op op, const Tensor& logits) {
  if (is_graph_read()) return as_node({name_of(op), {logits}}, [&] { return over_rows(op, logits); });
  const OpTypes types = types_for(op, {logits});
  require(logits.rank() >= 1, "{}: a scalar has no axis to take it over", name_of(op));
  if (logits.numel() == 0) return record_constant(name_of(op), logits.shape(), types.output, {logits});
  const bool logarithm = op == Op::kLogSoftmax;
  const Tensor x = cast(logits, types.input);
  SoftmaxTask task{x.detach(), types.output, logarithm};
  if (is_unchecked(x))
    task.guard = pointwise({{Op::kScale, MapResult::kValue, 1}, MapWatch{.checks_a = true}}, {x}, x.shape(), x.dtype());
  const Tensor y =
      settled(add_node(make_node(std::move(task), x.shape(), types.output, x.device(), {Laziness::kAnyOps})), {x});
  return record(name_of(op), OverflowCheck::kWatches, y, {x}, [y, types, logarithm](Gradients& gradients) {
    if (gradients.start_recording()) {
      const Tensor& dy = gradients.of_output();
      const Tensor own = gradients.output(y);
      return gradients.set(
          0, logarithm ? dy - exp(own) * sum_along(dy, -1, true) : own * (dy - sum_along(dy * own, -1, true)));
    }
    const Tensor dx = Tensor::empty(y.shape(), types.input, y.device());
    dispatch(y.device(), [&](auto backend) { softmax_gradient(backend, y, gradients.of_output(), dx, logarithm); });
    gradients.set(0, dx);
  });
}

}  // namespace

Tensor SoftmaxTask::compute() const {
  Tensor out = Tensor::empty(x.shape(), dtype, x.device());
  dispatch(x.device(), [&](auto backend) { softmax_rows(backend, x, out, logarithm); });
  if (node_of(guard) && node_of(guard)->awaits_check) evaluate({.checked = {guard}});
  return out;
}

Tensor softmax(const Tensor& logits) { return over_rows(Op::kSoftmax, logits); }
Tensor log_softmax(const Tensor& logits) { return over_rows(Op::kLogSoftmax, logits); }

}  // namespace mezzo
