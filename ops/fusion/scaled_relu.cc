#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/fusion/rewriting.h"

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

}  // namespace mezzo
