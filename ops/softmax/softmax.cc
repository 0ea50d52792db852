#include "mezzo/ops/softmax/softmax.h"
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/origin.h"
#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/ops/softmax/kernels.h"
#include "mezzo/ops/softmax/onnx_form.h"

namespace mezzo {

namespace {

Tensor over_rows(Op op, const Tensor& logits) {
  if (is_tracing()) return traced(over_rows, onnx_form::over_rows, op, logits);
  const OpTypes types = types_for(op, {logits});
  require(logits.rank() >= 1, "{}: a scalar has no axis to take it over", name_of(op));
  if (logits.numel() == 0) return record_constant(name_of(op), logits.shape(), types.output, {logits});
  const bool logarithm = op == Op::kLogSoftmax;
  const Tensor x = cast(logits, types.input);
  const auto rows = [x = x.detach(), types, logarithm] {
    Tensor out = Tensor::empty(x.shape(), types.output, x.device());
    dispatch(x.device(), [&](auto backend) { softmax_rows(backend, x, out, logarithm); });
    return out;
  };
  const auto pending = std::make_shared<PendingCall>(rows, is_unchecked(x) ? x : Tensor());
  const Tensor y = settled(defer(x.shape(), types.output, x.device(), pending), {x});
  return record(name_of(op), Sight::kWatches, y, {x}, [y, types, logarithm](Gradients& gradients) {
    const Tensor dx = Tensor::empty(y.shape(), types.input, y.device());
    dispatch(y.device(), [&](auto backend) { softmax_gradient(backend, y, gradients.of_output(), dx, logarithm); });
    gradients.set(0, dx);
  });
}

}  // namespace

Tensor softmax(const Tensor& logits) { return over_rows(Op::kSoftmax, logits); }
Tensor log_softmax(const Tensor& logits) { return over_rows(Op::kLogSoftmax, logits); }

}  // namespace mezzo
