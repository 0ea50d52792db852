#include "mezzo/framework/graph/node.h"
#include "mezzo/ops/attention/attention.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/fusion/rewrites.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/softmax.h"

namespace mezzo {
namespace {

// Walks back from a result, op by op.
struct Chain {
  // If that op made the tensor that the walk has reached, it goes on to that input of it.
  bool step_through(std::string_view op, size_t input = 0) {
    while (op != "cast" && step_through("cast")) {
    }
    const std::shared_ptr<const Origin> found = origin_of(reached);
    if (!found || found->op != op || found->shape != reached.shape() || !found->inputs.at(input).defined())
      return false;
    passed.push_back(std::exchange(reached, found->inputs[input]));
    origin = found;
    return true;
  }

  Tensor reached;
  std::shared_ptr<const Origin> origin;  // of the last step
  std::vector<Tensor> passed;
};

// Up to the product of queries and keys. Returns the scale, or 0.
float step_through_scores(Chain& chain) {
  float scale = 1;
  while (chain.step_through(name_of(Op::kScale)) || chain.step_through(name_of(Op::kDivide))) {
    if (chain.origin->inputs[1].defined()) return 0;
    const MapRule& rule = node_of(chain.passed.back())->as<Pointwise>()->rule;
    scale = rule.op == Op::kScale ? scale * rule.b : scale / rule.b;
  }
  return chain.step_through(name_of(Op::kMatmul)) && chain.reached.rank() > 2 && std::isnormal(scale) ? scale : 0;
}

// attention() takes a very low mask for -inf. Written out, a row that has nothing higher still gets weights.
Tensor as_bias(const Tensor& mask) { return where(mask > -INFINITY, clamp(mask, kMasked * 0.99F, INFINITY), mask); }

}  // namespace

std::vector<Tensor> rewrite_attention(const std::vector<Tensor>& inputs) {
  const Tensor& values = inputs[1];
  Chain weights{inputs[0]};
  if (values.rank() > 4 || !is_half(values.dtype()) || !weights.step_through(name_of(Op::kSoftmax))) return {};
  const Tensor guard = recipe_of<PendingCall>(weights.passed.back())->guard;
  for (const size_t side : {0, 1}) {
    Chain scores = weights;
    Tensor mask = scores.step_through(name_of(Op::kAdd), side) ? scores.origin->inputs[1 - side] : Tensor();
    const float scale = step_through_scores(scores);
    if (scale <= 0 || !recipe_of<PendingCall>(scores.passed.back())) continue;
    const Tensor& queries = scores.origin->inputs[0];
    const Tensor& turned_keys = scores.origin->inputs[1];
    if (queries.dtype() != values.dtype() || queries.size(-1) != values.size(-1) ||
        scores.passed.back().shape() != inputs[0].shape())
      continue;

    // The scores are FP32 now, so their checks go.
    scores.passed.push_back(guard);
    for (const Tensor& passed : scores.passed) {
      if (const auto node = node_of(passed)) node->awaits_check = false;
    }
    const Replacement replacement(Op::kAttention);
    const auto with_four_axes = [&](const Tensor& x) {
      return values.rank() == 4 || x.rank() < 3 ? x : reshape(x, {x.size(0), 1, x.size(1), x.size(2)});
    };
    if (mask.defined()) mask = as_bias(with_four_axes(unexpanded(mask, std::nullopt, std::nullopt)));
    const Tensor mixed = attention(with_four_axes(queries), with_four_axes(transpose(turned_keys, -1, -2)),
                                   with_four_axes(values), {.mask = mask, .scale = scale});
    return {reshape(mixed, queries.shape())};
  }
  return {};
}

}  // namespace mezzo
