#include "mezzo/ops/batch_norm/pending_norm.h"
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

Normalized run(const PendingNorm& norm) {
  Normalization work{norm.x,
                     norm.coefficients,
                     norm.epilogue.residual,
                     {},
                     norm.epilogue.relu,
                     !is_unchecked(norm.epilogue.residual),
                     norm.epilogue.drop,
                     norm.epilogue.activation};
  if (const auto shortcut = norm.epilogue.residual.defined() ? simple_norm_of(norm.epilogue.residual) : nullptr;
      shortcut && shortcut->is_linear()) {
    work.addend_may_mask = false;
    work.addend = shortcut->x;
    work.addend_coefficients = shortcut->coefficients;
  }
  return dispatch(norm.x.device(), [&](auto backend) { return normalize(backend, work); });
}

// Without the mask of a ReLU behind an addend.
Gate gate_of(const PendingNorm& norm) {
  return {.x = norm.x,
          .coefficients = norm.coefficients,
          .relu_from_x = norm.epilogue.relu && !norm.epilogue.residual.defined(),
          .activation = norm.epilogue.activation};
}

// False, with nothing done, unless the kernels for samples take the gate. A reshaped tensor has other samples or
// channels.
template <class Work>
bool with_sample_kernels(const Tensor& seen, const Gate& gate, Work work) {
  const bool activates = (gate.activation || gate.relu_from_x) && !gate.other.defined();
  if (!activates || !gate.x.device().is_cuda() || !is_half(gate.x.dtype()) || seen.shape() != gate.x.shape())
    return false;
  const WorkScope scope(gate.x.device());
  if_cuda(gate.x.device(), work);
  return true;
}

WithSums with_moments(const Tensor& x) {
  if (const auto producer = recipe_of<Producer>(x)) {
    if (std::optional<WithSums> result = producer->compute_with_moments(x)) return *std::move(result);
  }
  if (!node_of(x)) return dispatch(x.device(), [&](auto backend) { return sum_moments(backend, x); });
  const int64_t channels = x.size(-1);
  const Tensor sums = evaluate({.stored = {x}, .terms = {x, pointwise(Op::kMultiply, x, x)}, .width = channels});
  return {x, sums.view({sums.size(1), 2, channels})};
}

// As norm_input_gradient() for a g that has passed its gate, but pending, so that it shares a pass with its readers.
Tensor pending_input_gradient(const Tensor& g, const Tensor& x, const GradientSums& sums) {
  dispatch(x.device(), [&](auto backend) { finish_gradient_sums(backend, sums); });
  const auto row = [&](const Tensor& table, int64_t which) { return table.view({x.size(-1)}, which * x.size(-1)); };
  const Tensor centred = pointwise(Op::kSubtract, x, row(sums.coefficients, kMean));
  const Tensor through_variance = pointwise(Op::kMultiply, centred, row(sums.terms, kThroughVariance));
  const Tensor through_both = pointwise(Op::kAdd, through_variance, row(sums.terms, kThroughMean));
  return pointwise(Op::kMultiply, pointwise(Op::kSubtract, g, through_both), row(sums.coefficients, kScale), x.dtype());
}

// As in a network that normalises a stream before each branch.
bool meets_earlier_gradient(const Gradients& gradients, const Gate& gate) {
  return gradients.earlier(0).defined() && has_packed_rows(gate.x, gate.x.size(-1));
}

}  // namespace

Tensor norm_of_stored(Statistics statistics, bool measures) {
  PendingNorm norm;
  norm.x = statistics.x.values;
  norm.weight = statistics.weight;
  norm.bias = statistics.bias;
  norm.batch_statistics = measures;
  if (measures) statistics.x = with_moments(norm.x);
  materialize(norm.x);
  norm.coefficients = dispatch(norm.x.device(), [&](auto backend) { return finish_statistics(backend, statistics); });
  return submit(std::move(norm));
}

WithSums gated_gradient(Tensor dy, Gate gate) {
  if (const auto terms = terms_of(dy);
      terms && terms->first.dtype() == dy.dtype() && terms->second.dtype() == dy.dtype()) {
    std::tie(gate.other, dy) = *terms;
    materialize(gate.other);
  }
  if (const auto producer = recipe_of<Producer>(dy)) {
    if (std::optional<WithSums> result = producer->compute_through(gate)) return *std::move(result);
  }
  WithSums g;
  if (const auto scaled = recipe_of<PendingScaling>(dy);
      scaled && with_sample_kernels(scaled->scaling.x, gate,
                                    [&](auto cuda) { g = gate_scaled_samples(cuda, scaled->scaling, gate); }))
    return g;
  return dispatch(dy.device(), [&](auto backend) { return gate_and_sum(backend, dy, gate); });
}

GradientSums sums_to_finish(const WithSums& g, const Gate& gate, double share_of_row) {
  const auto table = [&](Shape shape) {
    shape.push_back(gate.x.size(-1));
    return Tensor::empty(std::move(shape), DType::kFloat32, gate.x.device());
  };
  return {g.partial_sums, gate.coefficients, share_of_row, table({}), table({}), table({kTermRows})};
}

void send_through_norm(const WithSums& g, const Gate& gate, double share_of_row, Gradients& gradients,
                       const SampleDrop& drop) {
  const GradientSums sums = sums_to_finish(g, gate, share_of_row);
  if (gate.always_store && meets_earlier_gradient(gradients, gate) && !drop.defined()) {
    gradients.set(0, pending_input_gradient(g.values, gate.x, sums));
  } else {
    dispatch(gate.x.device(), [&](auto backend) {
      if (!gradients.wanted(0)) return finish_gradient_sums(backend, sums);
      gradients.set(0, norm_input_gradient(backend, g.values, gate, sums, drop));
    });
  }
  gradients.set(1, sums.of_weight);
  gradients.set(2, sums.of_bias);
}

std::optional<PendingNorm> bypass(const Tensor& x) {
  const auto recipe = recipe_of<PendingNorm>(x);
  if (!recipe) return std::nullopt;
  PendingNorm norm = *recipe;
  if (requires_grad(x)) return x.impl().node == norm.node.lock() ? std::optional(norm) : std::nullopt;
  for (Tensor* input : {&norm.x, &norm.weight, &norm.bias, &norm.epilogue.residual}) {
    if (input->defined()) *input = input->detach();
  }
  return norm;
}

Tensor PendingNorm::compute() const { return run(*this).values; }

bool PendingNorm::scale_unstored(const SampleScaling& scaling, const Tensor& out) const {
  const Gate gate = gate_of(*this);
  return with_sample_kernels(scaling.x, gate, [&](auto cuda) { scale_activated_samples(cuda, gate, scaling, out); });
}

bool PendingNorm::sum_unstored(const Tensor& result, const Tensor& other, float factor, const Tensor& out) const {
  const Gate gate = gate_of(*this);
  return with_sample_kernels(result, gate, [&](auto cuda) { sum_activated_samples(cuda, gate, other, factor, out); });
}

Tensor submit(PendingNorm norm) {
  const auto label = norm.as_its_op();
  // Or a long stream of residual sums would be computed by one deep recursion.
  if (norm.epilogue.residual.defined() && !simple_norm_of(norm.epilogue.residual)) materialize(norm.epilogue.residual);
  const auto recipe = std::make_shared<PendingNorm>(std::move(norm));
  // With both an addend and a ReLU there is nothing left to wait for.
  const bool complete = recipe->epilogue.relu && recipe->epilogue.residual.defined();
  const Normalized result = complete ? run(*recipe) : Normalized{defer_like(recipe->x, recipe)};
  Gate gate = gate_of(*recipe);
  gate.mask = result.mask;
  Tensor out =
      record(name_of(Op::kBatchNorm), Sight::kWatches, result.values,
             {recipe->x, recipe->weight, recipe->bias, recipe->epilogue.residual},
             [gate, share = recipe->share_of_row(), drop = recipe->epilogue.drop](Gradients& gradients) mutable {
               gate.always_store = meets_earlier_gradient(gradients, gate);
               WithSums g = gated_gradient(gradients.of_output(), gate);
               if (drop.defined())
                 g.partial_sums =
                     dispatch(gate.x.device(), [&](auto backend) { return sums_behind_drop(backend, g, gate, drop); });
               // Unlike a ReLU's, another slope must be applied just once.
               Gate rest = gate;
               if (g.values.impl().storage != gradients.of_output().impl().storage) rest.activation.reset();
               send_through_norm(g, rest, share, gradients, drop);
               gradients.set(3, g.values);
             });
  recipe->node = out.impl().node;
  return out;
}

Tensor PendingNorm::absorb(const Tensor& result, const Epilogue& step) const {
  const bool adds = step.residual.defined() && !epilogue.residual.defined() && step.residual.dtype() == x.dtype() &&
                    step.type_of_sum == x.dtype();
  const bool drops = step.drop.defined() && is_simple() && x.numel() <= std::numeric_limits<int32_t>::max();
  // Backward finds a lone ReLU again from x, which does not show the drop.
  const bool rectifies = step.relu && (!epilogue.drop.defined() || epilogue.residual.defined());
  const bool activates = step.activation && is_simple() && is_half(x.dtype()) && has_packed_rows(x, x.size(-1));
  std::optional<PendingNorm> norm = bypass(result);
  if (!norm || epilogue.relu || epilogue.activation || !(drops || adds || rectifies || activates)) return {};
  norm->epilogue.activation = step.activation;
  if (drops) norm->epilogue.drop = step.drop;
  if (adds) norm->epilogue.residual = step.residual;
  norm->epilogue.relu = step.relu;
  return submit(*std::move(norm));
}

std::shared_ptr<const PendingNorm> simple_norm_of(const Tensor& x) {
  auto recipe = recipe_of<PendingNorm>(x);
  return recipe && recipe->is_simple() ? recipe : nullptr;
}

}  // namespace mezzo
