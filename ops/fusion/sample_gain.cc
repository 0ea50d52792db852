// Squeeze-and-excite: x * gain, with a gain for each sample and channel that is never expanded.

#include "mezzo/ops/fusion/sample_gain.h"

#include "mezzo/framework/graph/patterns.h"
#include "mezzo/ops/fusion/patterns.h"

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

// Whether `gain` is [samples, 1, 1, channels], and x an image that no light op is pending on.
bool is_gain_of_samples(const Tensor& gain, const Tensor& x) {
  return x.rank() == 4 && has_packed_samples(x) && gain.rank() == 4 && gain.size(0) == x.size(0) &&
         gain.size(-1) == x.size(-1) && gain.numel() == x.size(0) * x.size(-1) && gain.numel() < x.numel() && !light_node_of(x);
}

// False, with nothing done, unless the kernels for samples take the gate. A reshaped tensor has other samples or
// channels.
template <class Work>
bool with_sample_kernels(const Tensor& seen, const Gate& gate, Work work) {
  const bool activates = (gate.activation || gate.relu_from_x) && !gate.other.defined();
  if (!activates || !gate.x.device().is_cuda() || !is_half(gate.x.dtype()) || seen.shape() != gate.x.shape() ||
      !has_packed_samples(seen))
    return false;
  const WorkScope scope(gate.x.device());
  if_cuda(gate.x.device(), work);
  return true;
}

}  // namespace

Tensor multiply_samples(const PointwiseCall& call) {
  const DType dtype = call.types.output;
  if (call.rule.op != Op::kMultiply || call.a.dtype() != dtype || call.b.dtype() != dtype) return {};
  const bool is_swapped = is_gain_of_samples(call.a, call.b);
  const Tensor& x = is_swapped ? call.b : call.a;
  const Tensor& gain = is_swapped ? call.a : call.b;
  if (!is_gain_of_samples(gain, x)) return {};
  const Tensor y = SampleScalingTask{{x, gain, watch_for(call.rule, x, gain)}}.compute();
  return record(name_of(Op::kMultiply), Sight::kWatches, y, {x, gain}, [x, gain](Gradients& gradients) {
    const Tensor& dy = gradients.of_output();
    if (gradients.wanted(0)) gradients.set(0, add_task(SampleScalingTask{{dy, gain}}, x));
    if (!gradients.wanted(1)) return;
    const Tensor sums = Tensor::empty(gain.shape(), DType::kFloat32, x.device());
    if (!fused(SampleSumsCall{x, dy, 1, sums}))
      dispatch(x.device(), [&](auto backend) { sum_samples(backend, x, dy, 1, sums); });
    gradients.set(1, sums);
  });
}

Tensor shift_samples(const GlobalPoolGradientCall& call) {
  const TaskOf<SampleScalingTask> pending(call.earlier);
  if (!pending || pending->scaling.shift.defined()) return {};
  return add_task(SampleScalingTask{{pending->scaling.x, pending->scaling.gain, std::nullopt, call.dy, call.share}}, call.earlier);
}

bool normalize_in_scaling(const SampleScalingCall& call) {
  const TaskOf<BatchNormTask> norm(call.scaling.x);
  return norm && with_sample_kernels(call.scaling.x, norm->gate(), [&](auto cuda) {
           scale_activated_samples(cuda, norm->gate(), call.scaling, call.out);
         });
}

bool normalize_in_sums(const SampleSumsCall& call) {
  const TaskOf<BatchNormTask> norm(call.x);
  return norm && with_sample_kernels(call.x, norm->gate(), [&](auto cuda) {
           sum_activated_samples(cuda, norm->gate(), call.other, call.factor, call.out);
         });
}

GateCall::Result gate_scaled_samples(const GateCall& call) {
  const TaskOf<SampleScalingTask> dy(call.dy);
  std::optional<WithSums> g;
  if (dy) with_sample_kernels(dy->scaling.x, call.gate, [&](auto cuda) { g = gate_scaled_samples(cuda, dy->scaling, call.gate); });
  return g;
}

}  // namespace mezzo
