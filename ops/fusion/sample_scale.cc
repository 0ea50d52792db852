// Squeeze-and-excite: x * scale, with a scale for each sample and channel that is never expanded.

#include "mezzo/ops/fusion/sample_scale.h"

#include "mezzo/framework/graph/patterns.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/shape/broadcast.h"

namespace mezzo {
namespace {

// The gradient of x waits for what the pool of x sends back, and for the norm behind x.
struct SampleScalingTask {
  Tensor compute() const {
    Tensor out = empty_like(scaling.x);
    if (!fused(SampleScalingCall{scaling, out}))
      dispatch(out.device(), [&](auto backend) { scale_samples(backend, scaling, out); });
    return out;
  }

  SampleScaling scaling;
};

// Whether `scale` is [samples, 1, 1, channels], and x an image that no light op is pending on.
bool is_scale_of_samples(const Tensor& scale, const Tensor& x) {
  return x.rank() == 4 && has_packed_samples(x) && scale.rank() == 4 && scale.size(0) == x.size(0) &&
         scale.size(-1) == x.size(-1) && scale.numel() == x.size(0) * x.size(-1) && scale.numel() < x.numel() &&
         !light_node_of(x);
}

// False, with nothing done, unless the kernels for samples take the backward epilogue. A reshaped tensor has other
// samples or channels.
template <class Work>
bool with_sample_kernels(const Tensor& seen, const BackwardEpilogue& epilogue, Work work) {
  const bool activates = (epilogue.activation || epilogue.relu_from_x) && !epilogue.other.defined();
  if (!activates || !epilogue.x.device().is_cuda() || !is_half(epilogue.x.dtype()) ||
      seen.shape() != epilogue.x.shape() || !has_packed_samples(seen))
    return false;
  const WorkScope scope(epilogue.x.device());
  if_cuda(epilogue.x.device(), work);
  return true;
}

}  // namespace

Tensor multiply_samples(const PointwiseCall& call) {
  const DType dtype = call.types.output;
  if (call.rule.op != Op::kMultiply || call.a.dtype() != dtype || call.b.dtype() != dtype) return {};
  const bool is_swapped = is_scale_of_samples(call.a, call.b);
  const Tensor& x = is_swapped ? call.b : call.a;
  const Tensor& scale = is_swapped ? call.a : call.b;
  if (!is_scale_of_samples(scale, x)) return {};
  const Tensor y = SampleScalingTask{{x, scale, watch_for(call.rule, x, scale)}}.compute();
  return record(name_of(Op::kMultiply), OverflowCheck::kWatches, y, {x, scale}, [x, scale](Gradients& gradients) {
    const Tensor& dy = gradients.of_output();
    if (gradients.start_recording()) {
      gradients.set(0, dy * gradients.input(1, scale));
      return gradients.set(1, recorded_sum_to_shape(dy * gradients.input(0, x), scale.shape()));
    }
    if (gradients.wanted(0)) gradients.set(0, add_task(SampleScalingTask{{dy, scale}}, x));
    if (!gradients.wanted(1)) return;
    const Tensor sums = Tensor::empty(scale.shape(), DType::kFloat32, x.device());
    if (!fused(SampleSumsCall{x, dy, 1, sums}))
      dispatch(x.device(), [&](auto backend) { sum_samples(backend, x, dy, 1, sums); });
    gradients.set(1, sums);
  });
}

Tensor shift_samples(const GlobalPoolGradientCall& call) {
  const TaskOf<SampleScalingTask> pending(call.earlier);
  if (!pending || pending->scaling.bias.defined()) return {};
  return add_task(SampleScalingTask{{pending->scaling.x, pending->scaling.scale, std::nullopt, call.dy, call.share}},
                  call.earlier);
}

bool normalize_in_scaling(const SampleScalingCall& call) {
  const TaskOf<BatchNormTask> norm(call.scaling.x);
  return norm && with_sample_kernels(call.scaling.x, norm->backward_epilogue(), [&](auto cuda) {
           scale_activated_samples(cuda, norm->backward_epilogue(), call.scaling, call.out);
         });
}

bool normalize_in_sums(const SampleSumsCall& call) {
  const TaskOf<BatchNormTask> norm(call.x);
  return norm && with_sample_kernels(call.x, norm->backward_epilogue(), [&](auto cuda) {
           sum_activated_samples(cuda, norm->backward_epilogue(), call.other, call.factor, call.out);
         });
}

BackwardEpilogueCall::Result scale_samples_through_epilogue(const BackwardEpilogueCall& call) {
  const TaskOf<SampleScalingTask> dy(call.dy);
  std::optional<WithSums> g;
  if (dy)
    with_sample_kernels(dy->scaling.x, call.epilogue,
                        [&](auto cuda) { g = scale_samples_through_epilogue(cuda, dy->scaling, call.epilogue); });
  return g;
}

}  // namespace mezzo
