#include "mezzo/framework/graph/node.h"
#include "mezzo/ops/attention/attention.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/fusion/rewriting.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/masked.h"
#include "mezzo/ops/softmax/softmax.h"
#include "mezzo/ops/softmax/task.h"

namespace mezzo {
namespace {

// Up to the product of queries and keys. Returns the scale, or 0.
float step_through_scores(Chain& chain) {
  float scale = 1;
  while (chain.step_through(name_of(Op::kScale)) || chain.step_through(name_of(Op::kDivide))) {
    if (chain.origin->inputs[1].defined()) return 0;
    const MapRule& rule = chain.rule();
    scale = rule.op == Op::kScale ? scale * rule.b : scale / rule.b;
  }
  return chain.step_through(name_of(Op::kMatmul)) && chain.reached.rank() > 2 && std::isnormal(scale) ? scale : 0;
}

}  // namespace

// matmul(softmax(matmul(q, transposed k) * scale + mask), v). The scale and the mask are optional, and casts may stand
// anywhere.
Tensor rewrite_attention(const BatchedMatmulCall& call) {
  const Tensor& values = call.b;
  Chain weights{call.a};
  if (!may_rewrite() || values.rank() > 4 || !is_half(values.dtype()) || !weights.step_through(name_of(Op::kSoftmax)))
    return {};
  const TaskOf<SoftmaxTask> softmax(weights.passed.back());
  if (!softmax) return {};
  for (const size_t side : {0, 1}) {
    Chain scores = weights;
    Tensor mask = scores.step_through(name_of(Op::kAdd), side) ? scores.origin->inputs[1 - side] : Tensor();
    const float scale = step_through_scores(scores);
    if (scale <= 0 || !TaskOf<BatchedGemmTask>(scores.passed.back())) continue;
    const Tensor& queries = scores.origin->inputs[0];
    const Tensor& turned_keys = scores.origin->inputs[1];
    if (queries.dtype() != values.dtype() || queries.size(-1) != values.size(-1) ||
        scores.passed.back().shape() != call.a.shape())
      continue;

    scores.passed.push_back(softmax->guard);
    scores.drop_checks();
    const Replacement replacement(Op::kAttention);
    const auto with_four_axes = [&](const Tensor& x) {
      return values.rank() == 4 || x.rank() < 3 ? x : reshape(x, {x.size(0), 1, x.size(1), x.size(2)});
    };
    if (mask.defined()) mask = as_bias(with_four_axes(unexpanded(mask, std::nullopt, std::nullopt)));
    const Tensor mixed = attention(with_four_axes(queries), with_four_axes(transpose(turned_keys, -1, -2)),
                                   with_four_axes(values), {.mask = mask, .scale = scale});
    return reshape(mixed, queries.shape());
  }
  return {};
}

}  // namespace mezzo
