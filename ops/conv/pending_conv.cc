#include "mezzo/ops/conv/pending_conv.h"

#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/conv/projected_norm.h"
#include "mezzo/ops/conv/streaming.h"

namespace mezzo {
namespace {

// Three quarters of it are zeros.
bool is_sparse_gradient(const ConvTask& task) {
  return task.pass == ConvPass::kInputGradient && task.geometry.is_pointwise(2);
}

WithSums run_and_follow(const PendingConv& conv, const ConvTask& task) {
  WithSums result = run_conv(task);
  if (conv.follower.defined()) materialize(conv.follower);
  return result;
}

Tensor without_its_zeros(const PendingConv& sparse) {
  const auto label = sparse.as_its_op();
  ConvTask task = sparse.task;
  task.geometry = task.geometry.dense();
  return run_and_follow(sparse, task).values;
}

WithSums run_with_sums(const PendingConv& conv, const Gate& gate) {
  const auto label = conv.as_its_op();
  ConvTask task = conv.task;
  task.with_sums = true;
  task.gate = gate;
  return run_and_follow(conv, task);
}

}  // namespace

WithSums run_conv(const ConvTask& task) {
  return dispatch(task.device, [&](auto backend) {
    if (thread_context().watcher != nullptr && !task.device.is_cuda())
      thread_context().watcher->note({task.geometry.flops()});
    return convolve(backend, task);
  });
}

Layout pixels_read_by(const ConvGeometry& geometry) {
  Layout layout{strides_of(geometry.x_shape())};
  layout.strides[1] *= geometry.rows.stride;
  layout.strides[2] *= geometry.columns.stride;
  return layout;
}

Tensor PendingConv::compute() const {
  if (!task.must_stream() || !is_sparse_gradient(task)) return run_and_follow(*this, task).values;
  const Tensor dense = without_its_zeros(*this);
  Tensor whole = Tensor::zeros(task.geometry.x_shape(), task.dtype, task.device);
  copy_strided(dense.shape(), dense, {strides_of(dense.shape())}, whole, pixels_read_by(task.geometry));
  return whole;
}

std::optional<WithSums> PendingConv::compute_with_moments(const Tensor& result) const {
  if (task.pass != ConvPass::kForward) return std::nullopt;
  WithSums summed = run_with_sums(*this, Gate());
  fulfil(result, summed.values);
  return summed;
}

std::optional<WithSums> PendingConv::compute_through(const Gate& gate) const {
  if (!gate.coefficients.defined() || gate.activation || task.pass != ConvPass::kInputGradient) return std::nullopt;
  if ((task.must_stream() && is_sparse_gradient(task)) || (task.sparse_addend.defined() && gate.other.defined()))
    return std::nullopt;
  return run_with_sums(*this, gate);
}

Tensor PendingConv::absorb_norm(const Statistics& statistics) const {
  const Tensor& result = statistics.x.values;
  if (task.pass != ConvPass::kForward || (requires_grad(result) && result.impl().node != node.lock())) return {};
  return project_norm(*this, statistics);
}

void send_to_input(ConvTask task, Gradients& gradients, const Tensor& follower) {
  const auto later = [&] {
    const auto recipe = std::make_shared<PendingConv>(task);
    recipe->follower = follower;
    return defer(task.geometry.x_shape(), task.dtype, task.device, recipe);
  };
  // A strided shortcut's gradient is added here, so its zeros are neither written nor read.
  const Tensor earlier = gradients.earlier(0);
  const auto shortcut = earlier.defined() ? recipe_of<PendingConv>(earlier) : nullptr;
  // A small one stays in L2, and may have a faster kernel than the streaming one.
  if (!shortcut || !is_sparse_gradient(shortcut->task) || earlier.numel() < execution().recompute_from / 8 ||
      !can_stream(task))
    return gradients.set(0, later());
  task.sparse_addend = without_its_zeros(*shortcut);
  gradients.set_total(0, later());
}

}  // namespace mezzo
