// What joins the passes of a batch norm, and those of them that join a convolution.

#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/fusion/rewriting.h"

namespace mezzo {
namespace {

// The op as a part of x's epilogue, if it is one.
std::optional<Epilogue> step_on(const Tensor& x, Op op, const Tensor& other, DType dtype) {
  if (op == Op::kRelu && x.dtype() == dtype) return Epilogue{.relu = true};
  const bool activates =
      op == Op::kGelu || op == Op::kGeluTanh || op == Op::kSilu || op == Op::kHardSwish || op == Op::kRelu6;
  if (activates && x.dtype() == dtype) return Epilogue{.activation = op};
  if (op == Op::kAdd && other.defined() && other.shape() == x.shape())
    return Epilogue{.residual = other, .type_of_sum = dtype};
  return std::nullopt;
}

WithSums convolve_with_sums(const TaskOf<ConvPassTask>& conv, const BackwardEpilogue& epilogue) {
  const auto label = conv.as_its_op();
  ConvTask task = conv->task;
  task.with_sums = true;
  task.epilogue = epilogue;
  return conv->run(task);
}

}  // namespace

Tensor join_either_operand(const PointwiseCall& call, Tensor (*join)(const Tensor& x, const Epilogue& step)) {
  for (const auto& [x, other] : {std::tie(call.a, call.b), std::tie(call.b, call.a)}) {
    if (!node_of(x) || node_of(x)->is_light()) continue;
    const std::optional<Epilogue> step = step_on(x, call.rule.op, other, call.types.input);
    if (Tensor result = step ? join(x, *step) : Tensor(); result.defined()) return result;
  }
  return {};
}

Tensor with_step_in_norm(const Tensor& x, const Epilogue& step) {
  std::optional<BatchNormTask> norm = bypass<BatchNormTask>(x);
  if (!norm || norm->epilogue.relu || norm->epilogue.activation) return {};
  Epilogue& epilogue = norm->epilogue;
  const bool adds = step.residual.defined() && !epilogue.residual.defined() && step.residual.dtype() == x.dtype() &&
                    step.type_of_sum == x.dtype();
  const bool drops = step.drop.defined() && norm->is_simple() && x.numel() <= std::numeric_limits<int32_t>::max();
  // Backward finds a lone ReLU again from x, which does not show the drop.
  const bool rectifies = step.relu && (!epilogue.drop.defined() || epilogue.residual.defined());
  const bool activates = step.activation && norm->is_simple() && is_half(x.dtype()) && has_packed_rows(x, x.size(-1));
  if (!(drops || adds || rectifies || activates)) return {};
  epilogue.activation = step.activation;
  if (drops) epilogue.drop = step.drop;
  if (adds) epilogue.residual = step.residual;
  epilogue.relu = step.relu;
  const auto label = TaskOf<BatchNormTask>(x).as_its_op();
  return submit(*norm);
}

Tensor join_batch_norm(const PointwiseCall& call) { return join_either_operand(call, with_step_in_norm); }
Tensor join_batch_norm(const DropPathCall& call) { return with_step_in_norm(call.x, {.drop = call.drop}); }

MomentsCall::Result sum_in_convolution(const MomentsCall& call) {
  const TaskOf<ConvPassTask> conv(call.x);
  if (!conv || conv->task.pass != ConvPass::kForward) return std::nullopt;
  WithSums summed = convolve_with_sums(conv, BackwardEpilogue());
  materialize_as(call.x, summed.values);
  return summed;
}

BackwardEpilogueCall::Result epilogue_in_dgrad(const BackwardEpilogueCall& call) {
  const TaskOf<ConvPassTask> conv(call.dy);
  if (!conv || conv->task.pass != ConvPass::kInputGradient || call.epilogue.activation) return std::nullopt;
  const ConvTask& task = conv->task;
  if ((task.must_stream() && conv->is_sparse_gradient()) ||
      (task.sparse_addend.defined() && call.epilogue.other.defined()))
    return std::nullopt;
  return convolve_with_sums(conv, call.epilogue);
}

}  // namespace mezzo
