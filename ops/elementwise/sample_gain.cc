#include "mezzo/ops/elementwise/sample_gain.h"

#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/tensor/deferred.h"

namespace mezzo {

Tensor PendingScaling::compute() const {
  Tensor out = empty_like(scaling.x);
  dispatch(out.device(), [&](auto backend) { scale_samples(backend, scaling, out); });
  return out;
}

bool has_packed_samples(const Tensor& x) {
  return x.rank() >= 3 && x.numel() > 0 && x.numel() < int64_t{1} << 31 && x.size(-1) % 8 == 0;
}

bool is_gain_of_samples(const Tensor& gain, const Tensor& x) {
  return execution().fuse && has_packed_samples(x) && gain.rank() == x.rank() && gain.size(0) == x.size(0) &&
         gain.size(-1) == x.size(-1) && gain.numel() == x.size(0) * x.size(-1) && gain.numel() < x.numel();
}

Tensor multiply_samples(const Tensor& x, const Tensor& gain, const MapWatch& watch) {
  name_work(name_of(Op::kMultiply));
  const Tensor y = PendingScaling({x, gain, watch}).compute();
  return record(name_of(Op::kMultiply), Sight::kWatches, y, {x, gain}, [x, gain](Gradients& gradients) {
    const Tensor& dy = gradients.of_output();
    if (gradients.wanted(0)) gradients.set(0, defer_like(x, std::make_shared<PendingScaling>(SampleScaling{dy, gain})));
    if (!gradients.wanted(1)) return;
    const Tensor sums = Tensor::empty(gain.shape(), DType::kFloat32, x.device());
    dispatch(x.device(), [&](auto backend) { sum_samples(backend, x, dy, 1, sums); });
    gradients.set(1, sums);
  });
}

Tensor with_shift_of_samples(const Tensor& gradient, const Tensor& shift, float share) {
  const auto pending = gradient.defined() ? recipe_of<PendingScaling>(gradient) : nullptr;
  if (!pending || pending->scaling.shift.defined()) return {};
  const SampleScaling shifted{pending->scaling.x, pending->scaling.gain, std::nullopt, shift, share};
  return defer_like(gradient, std::make_shared<PendingScaling>(shifted));
}

}  // namespace mezzo
