#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/ops/reduce/kernels.h"

namespace mezzo {
namespace {

Tensor reduce(Op op, const Tensor& input, float factor) {
  const OpTypes types = types_for(op, {input});
  const Tensor x = cast(input, types.input);
  const Tensor out = Tensor::empty({}, types.output, x.device());
  dispatch(x.device(), [&](auto backend) { sum_rows(backend, x, out, factor); });
  return record(name_of(op), out, {x}, [shape = x.shape(), types, factor](Gradients& gradients) {
    const Tensor& dy = gradients.of_output();
    const Tensor dx = Tensor::empty(shape, types.input, dy.device());
    dispatch(dx.device(), [&](auto backend) { spread(backend, dy, dx, factor); });
    gradients.set(0, dx);
  });
}

}  // namespace

Tensor sum(const Tensor& x) { return reduce(Op::kSum, x, 1); }
Tensor mean(const Tensor& x) { return reduce(Op::kMean, x, 1 / static_cast<float>(x.numel())); }

}  // namespace mezzo
