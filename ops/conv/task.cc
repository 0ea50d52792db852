#include "mezzo/ops/conv/task.h"

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/conv/sm90/streaming.h"

namespace mezzo {
namespace {

Tensor without_its_zeros(const ConvPassTask& sparse) {
  ConvTask task = sparse.task;
  task.geometry = task.geometry.dense();
  return sparse.run(task).values;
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

WithSums ConvPassTask::run(const ConvTask& variant) const {
  WithSums result = run_conv(variant);
  if (follower.defined()) materialize(follower);
  return result;
}

Tensor ConvPassTask::compute() const {
  if (!task.must_stream() || !is_sparse_gradient()) return run(task).values;
  const Tensor dense = without_its_zeros(*this);
  Tensor whole = Tensor::zeros(task.geometry.x_shape(), task.dtype, task.device);
  copy_strided(dense.shape(), dense, {strides_of(dense.shape())}, whole, pixels_read_by(task.geometry));
  return whole;
}

Tensor recorded_pass(ConvTask task, ConvOperand result, std::array<Tensor, 3> operands) {
  const auto index = static_cast<size_t>(result);
  operands[index] = {};
  task = {std::array{ConvPass::kInputGradient, ConvPass::kWeightGradient, ConvPass::kForward}[index], task.geometry,
          task.dtype, task.device, task.tf32};
  for (size_t i = 0; Tensor* own : {&task.x, &task.weight, &task.dy}) {
    if (Tensor& operand = operands[i++]; operand.defined())
      materialize(*own = (operand = cast(operand, task.dtype)).detach());
  }
  return record(name_of(Op::kConv2d), OverflowCheck::kMakes, run_conv(task).values, {operands.begin(), operands.end()},
                [task, result](Gradients& gradients) {
                  gradients.start_recording();
                  send_between_operands(task, result, gradients);
                });
}

void send_between_operands(const ConvTask& task, ConvOperand result, Gradients& gradients) {
  std::array operands = {gradients.input(0, task.x), gradients.input(1, task.weight),
                         task.dy.defined() ? gradients.input(2, task.dy) : Tensor()};
  operands[static_cast<size_t>(result)] = gradients.of_output();
  for (size_t i = 0; i < (result == ConvOperand::kOutput ? 2 : 3); ++i) {
    if (gradients.wanted(i)) gradients.set(i, recorded_pass(task, static_cast<ConvOperand>(i), operands));
  }
}

void send_to_input(ConvTask task, Gradients& gradients, const Tensor& follower) {
  const auto later = [&] {
    return add_node(make_node(ConvPassTask{task, follower}, task.geometry.x_shape(), task.dtype, task.device));
  };
  // A strided shortcut's gradient is added here, so its zeros are neither written nor read.
  const Tensor earlier = gradients.earlier(0);
  const TaskOf<ConvPassTask> shortcut(earlier);
  // A small one stays in L2, and may have a faster kernel than the streaming one.
  if (!shortcut || !shortcut->is_sparse_gradient() || earlier.numel() < execution().recompute_from / 8 ||
      !can_stream(task))
    return gradients.set(0, later());
  task.sparse_addend = [&] {
    const auto label = shortcut.as_its_op();
    return without_its_zeros(*shortcut);
  }();
  gradients.set_total(0, later());
}

}  // namespace mezzo
