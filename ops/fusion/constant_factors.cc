// A constant factor goes where it costs least.

#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/fusion/rewriting.h"
#include "mezzo/ops/matmul/matmul.h"

namespace mezzo {

// A ReLU keeps its result for backward, and the next op keeps the product. In the other order they are one tensor. A
// factor above 1 could make a negative input overflow.
Tensor scale_before_relu(const PointwiseCall& call) {
  if (call.rule.op != Op::kScale || call.rule.b <= 0 || call.rule.b > 1 || !may_rewrite() || !is_recording(call.a))
    return {};
  const std::shared_ptr<const Origin> origin = origin_of(call.a);
  if (!origin || origin->op != name_of(Op::kRelu) || origin->shape != call.a.shape()) return {};
  const Tensor& x = origin->inputs[0];
  if (!light_node_of(x) || x.dtype() != call.types.output || call.a.dtype() != call.types.output) return {};
  // The product has its check.
  node_of(call.a)->awaits_check = false;
  const Replacement replacement(Op::kRelu);
  return relu(x * call.rule.b);
}

// On a much smaller operand, which spares backward a pass too. One that is far from 1 would move that out of range.
Tensor scale_before_linear(const PointwiseCall& call) {
  const float factor = call.rule.b;
  const TaskOf<GemmTask> gemm(call.a);
  if (call.rule.op != Op::kScale || !(std::abs(std::log2(std::abs(factor))) <= 4) || !may_rewrite() || !gemm ||
      gemm->fp8 || !gemm->runs_in_library() || call.a.dtype() != call.types.output)
    return {};
  const std::shared_ptr<const Origin> layer = origin_of(call.a);
  if (!layer || layer->op != name_of(Op::kLinear) || layer->shape != call.a.shape() ||
      std::ranges::any_of(layer->inputs, requires_grad) != requires_grad(call.a))
    return {};
  std::vector<Tensor> inputs = layer->inputs;
  Tensor& bias = inputs[2];
  Tensor& smaller = inputs[!bias.defined() && inputs[0].numel() < inputs[1].numel() ? 0 : 1];
  if (4 * smaller.numel() > call.a.numel()) return {};
  const Replacement replacement(Op::kLinear);
  smaller = smaller * factor;
  return linear(inputs[0], inputs[1], bias.defined() ? bias * factor : bias);
}

}  // namespace mezzo
