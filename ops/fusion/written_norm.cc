// RMS and layer norms over the last axis that were written out of means, squares and roots.

#include "mezzo/framework/autograd/node.h"
#include "mezzo/ops/fusion/light_patterns.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/fusion/rewriting.h"
#include "mezzo/ops/reduce/task.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

// Through casts that lost nothing.
Tensor before_casts(Tensor x) {
  for (auto origin = origin_of(x); origin && origin->op == "cast" && x.dtype() == DType::kFloat32 &&
                                   origin->shape == x.shape() && is_floating(origin->inputs[0].dtype());
       origin = origin_of(x))
    x = origin->inputs[0];
  return x;
}

bool is_one_value(const Tensor& first, const Tensor& second) {
  const Tensor a = before_casts(first);
  const Tensor b = before_casts(second);
  return is_same(a, b) && (requires_grad(a) || requires_grad(b) ? a.impl().node == b.impl().node : true);
}

bool step_through_constant(Chain& chain, Op op) {
  return chain.step_through(name_of(op)) && !chain.origin->inputs[1].defined();
}

bool step_through_row_mean(Chain& chain) {
  return chain.step_through(name_of(Op::kMean)) && TaskOf<RowMeanTask>(chain.passed.back());
}

// The root of the mean square or, unless it is a divisor, its inverse.
bool step_through_root(Chain& chain, bool is_divisor) {
  if (chain.step_through(name_of(is_divisor ? Op::kSqrt : Op::kRsqrt))) return true;
  return step_through_constant(chain, Op::kPow) && chain.rule().b == (is_divisor ? 0.5F : -0.5F);
}

bool step_through_square(Chain& chain) {
  if (chain.step_through(name_of(Op::kMultiply))) return is_one_value(chain.reached, chain.origin->inputs[1]);
  return step_through_constant(chain, Op::kPow) && chain.rule().b == 2;
}

// x, if that is x - mean_along(x, -1, true).
Tensor uncentred(const Tensor& centred, Chain& passed) {
  Chain chain{centred};
  if (!chain.step_through(name_of(Op::kSubtract), 1)) return {};
  Tensor x = chain.origin->inputs[0];
  chain.step_through("expand");
  if (!step_through_row_mean(chain) || !is_one_value(chain.reached, x)) return {};
  passed.passed.insert(passed.passed.end(), chain.passed.begin(), chain.passed.end());
  return x;
}

Tensor rewritten_norm(const Tensor& given, const Tensor& root, const PointwiseCall& call) {
  Chain chain{root};
  if (!step_through_root(chain, call.rule.op == Op::kDivide) || !step_through_constant(chain, Op::kAdd)) return {};
  const float epsilon = chain.rule().b;
  if (!step_through_row_mean(chain) || !step_through_square(chain) || epsilon <= 0 || !std::isnormal(epsilon))
    return {};
  // The variance may have a difference of its own.
  const Tensor centre = uncentred(given, chain);
  const Tensor other = centre.defined() ? uncentred(chain.reached, chain) : Tensor();
  const bool is_layer_norm = other.defined() && is_one_value(centre, other);
  if (!is_layer_norm && (centre.defined() || !is_one_value(given, chain.reached))) return {};
  const Tensor x = before_casts(is_layer_norm ? centre : given);
  if (!has_whole_tape(chain, x)) return {};
  chain.drop_checks();
  const Op op = is_layer_norm ? Op::kLayerNorm : Op::kRmsNorm;
  const Replacement replacement(op);
  return submit_row_norm({op, static_cast<float>(x.size(-1)), epsilon}, x, {}, {}, call.types.output);
}

Tensor joined_norm(const Tensor& normalized, const Tensor& vector, const PointwiseCall& call) {
  Chain chain{normalized};
  while (chain.step_through("cast")) {
  }
  const TaskOf<RowNormTask> task(chain.reached);
  const std::shared_ptr<const Origin> origin = origin_of(chain.reached);
  if (!task || !origin || !task->state->is_rewritten || task->state->has_run || !is_per_channel(vector, normalized) ||
      !has_whole_tape(chain, chain.reached))
    return {};
  const RowNorm& norm = task->state->norm;
  // A bias that is no parameter may be a mask.
  const bool is_bias = call.rule.op == Op::kAdd;
  const bool is_parameter = vector.impl().node && vector.impl().node->is_leaf();
  if (norm.bias.defined() || (is_bias ? !is_parameter || norm.rule.op != Op::kLayerNorm : norm.weight.defined()))
    return {};
  const Replacement replacement(norm.rule.op);
  const Tensor own = cast(reshape(vector, {vector.numel()}), DType::kFloat32);
  return submit_row_norm(norm.rule, origin->inputs[0], is_bias ? origin->inputs[1] : own, is_bias ? own : Tensor(),
                         call.types.output);
}

}  // namespace

// x * rsqrt(mean(x * x) + epsilon) or x / sqrt(...), where x may have had its mean taken off.
Tensor rewrite_norm(const PointwiseCall& call) {
  if ((call.rule.op != Op::kMultiply && call.rule.op != Op::kDivide) || !call.b.defined() || !may_rewrite()) return {};
  const Tensor result = rewritten_norm(call.a, call.b, call);
  return result.defined() || call.rule.op == Op::kDivide ? result : rewritten_norm(call.b, call.a, call);
}

Tensor join_written_norm(const PointwiseCall& call) {
  if ((call.rule.op != Op::kMultiply && call.rule.op != Op::kAdd) || !call.b.defined() || !may_rewrite()) return {};
  const Tensor result = joined_norm(call.a, call.b, call);
  return result.defined() ? result : joined_norm(call.b, call.a, call);
}

}  // namespace mezzo
