#include "mezzo/ops/batch_norm/task.h"
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/dropout/calls.h"
#include "mezzo/ops/elementwise/calls.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

bool is_simple_norm(const Tensor& x) {
  const TaskOf<BatchNormTask> norm(x);
  return norm && norm->is_simple();
}

// As norm_input_gradient() for a g that has passed its backward epilogue, but pending, so that it shares a pass with
// its readers.
Tensor pending_input_gradient(const Tensor& g, const Tensor& x, const GradientSums& sums) {
  dispatch(x.device(), [&](auto backend) { finish_gradient_sums(backend, sums); });
  const auto row = [&](const Tensor& table, int64_t which) { return table.alias({x.size(-1)}, which * x.size(-1)); };
  const Tensor centred = pointwise(Op::kSubtract, x, row(sums.coefficients, kMean));
  const Tensor through_variance = pointwise(Op::kMultiply, centred, row(sums.terms, kThroughVariance));
  const Tensor through_both = pointwise(Op::kAdd, through_variance, row(sums.terms, kThroughMean));
  return pointwise(Op::kMultiply, pointwise(Op::kSubtract, g, through_both), row(sums.coefficients, kScale), x.dtype());
}

// As in a network that normalises a stream before each branch.
bool meets_earlier_gradient(const Gradients& gradients, const BackwardEpilogue& epilogue) {
  return gradients.earlier(0).defined() && has_packed_rows(epilogue.x, epilogue.x.size(-1));
}

}  // namespace

Normalized BatchNormTask::run() const {
  const Tensor& addend = epilogue.residual;
  Normalization work{
      x, coefficients, addend, {}, epilogue.relu, !is_unchecked(addend), epilogue.drop, epilogue.activation};
  if (const TaskOf<BatchNormTask> shortcut(addend); shortcut && shortcut->is_linear()) {
    work.addend_may_mask = false;
    work.addend = shortcut->x;
    work.addend_coefficients = shortcut->coefficients;
  }
  return dispatch(x.device(), [&](auto backend) { return normalize(backend, work); });
}

BackwardEpilogue BatchNormTask::backward_epilogue() const {
  return {.x = x,
          .coefficients = coefficients,
          .relu_from_x = epilogue.relu && !epilogue.residual.defined(),
          .activation = epilogue.activation};
}

PlainNorm BatchNormTask::plain() const {
  return {{x.detach(), weight.detach(), bias.detach()},
          coefficients,
          batch_statistics ? std::optional(epsilon) : std::nullopt,
          epilogue.relu && !epilogue.residual.defined() ? Op::kRelu : epilogue.activation};
}

Tensor PlainNorm::operator()(const std::vector<Tensor>& inputs) const {
  const Tensor& x = inputs[0];
  const Tensor rows = reshape(cast(x, DType::kFloat32), {-1, x.size(-1)});
  const Tensor centred = rows - (epsilon ? mean_along(rows, 0) : select(coefficients, 0, kMean));
  const Tensor inverse =
      epsilon ? rsqrt(mean_along(centred * centred, 0) + *epsilon) : select(coefficients, 0, kInverseDeviation);
  const Tensor y = cast(reshape(centred * (inverse * inputs[1]) + inputs[2], x.shape()), x.dtype());
  return activation ? activation_by_op(*activation, y) : y;
}

Tensor recorded_through_mask(const Tensor& dy, const BackwardEpilogue& epilogue) {
  if (!epilogue.mask.defined()) return dy;
  return dy * through_epilogue(Tensor::full(dy.shape(), 1, dy.dtype(), dy.device()), epilogue).values;
}

WithSums with_moments(const Tensor& x) {
  if (std::optional<WithSums> result = fused(MomentsCall{x})) return *std::move(result);
  if (!light_node_of(x)) return dispatch(x.device(), [&](auto backend) { return sum_moments(backend, x); });
  const int64_t channels = x.size(-1);
  const Tensor sums = evaluate({.stored = {x}, .terms = {x, pointwise(Op::kMultiply, x, x)}, .width = channels});
  return {x, sums.alias({sums.size(1), 2, channels})};
}

BatchNormTask prepare_norm(Statistics statistics, bool measures) {
  BatchNormTask norm;
  norm.x = statistics.x.values;
  norm.weight = statistics.weight;
  norm.bias = statistics.bias;
  norm.batch_statistics = measures;
  norm.epsilon = statistics.epsilon;
  if (measures) norm.coefficients = fused(StatisticsCall{statistics});
  if (norm.coefficients.defined()) return norm;
  if (measures) statistics.x = with_moments(norm.x);
  materialize(norm.x);
  norm.coefficients = dispatch(norm.x.device(), [&](auto backend) { return finish_statistics(backend, statistics); });
  return norm;
}

WithSums through_epilogue(Tensor dy, BackwardEpilogue epilogue) {
  if (const auto terms = terms_of(dy);
      terms && terms->first.dtype() == dy.dtype() && terms->second.dtype() == dy.dtype()) {
    std::tie(epilogue.other, dy) = *terms;
    materialize(epilogue.other);
  }
  if (std::optional<WithSums> result = fused(BackwardEpilogueCall{dy, epilogue})) return *std::move(result);
  return dispatch(dy.device(), [&](auto backend) { return run_backward_epilogue(backend, dy, epilogue); });
}

GradientSums sums_to_finish(const WithSums& g, const BackwardEpilogue& epilogue, double share_of_row) {
  const auto table = [&](Shape shape) {
    shape.push_back(epilogue.x.size(-1));
    return Tensor::empty(std::move(shape), DType::kFloat32, epilogue.x.device());
  };
  return {g.partial_sums, epilogue.coefficients, share_of_row, table({}), table({}), table({kTermRows})};
}

void send_through_norm(const WithSums& g, const BackwardEpilogue& epilogue, double share_of_row, Gradients& gradients,
                       const SampleDrop& drop) {
  const GradientSums sums = sums_to_finish(g, epilogue, share_of_row);
  if (epilogue.always_store && meets_earlier_gradient(gradients, epilogue) && !drop.defined()) {
    gradients.set(0, pending_input_gradient(g.values, epilogue.x, sums));
  } else {
    dispatch(epilogue.x.device(), [&](auto backend) {
      if (!gradients.wanted(0)) return finish_gradient_sums(backend, sums);
      gradients.set(0, norm_input_gradient(backend, g.values, epilogue, sums, drop));
    });
  }
  gradients.set(1, sums.of_weight);
  gradients.set(2, sums.of_bias);
}

Tensor submit(const BatchNormTask& norm) {
  const Epilogue& forward = norm.epilogue;
  // Or a long stream of residual sums would be computed by one deep recursion.
  if (forward.residual.defined() && !is_simple_norm(forward.residual)) materialize(forward.residual);
  // With both an addend and a ReLU there is nothing left to wait for.
  const bool complete = forward.relu && forward.residual.defined();
  // An input that is a view takes no memory of its own, so there is room to keep the result.
  const NodeTraits traits{Laziness::kOnTape, norm.is_simple() && !node_of(norm.x)};
  const Normalized result = complete ? norm.run() : Normalized{add_task(norm, norm.x, traits)};
  BackwardEpilogue epilogue = norm.backward_epilogue();
  epilogue.mask = result.mask;
  return record(
      name_of(Op::kBatchNorm), OverflowCheck::kWatches, result.values,
      {norm.x, norm.weight, norm.bias, forward.residual},
      [epilogue, share = norm.share_of_row(), drop = forward.drop, plain = norm.plain()](Gradients& gradients) mutable {
        if (gradients.start_recording()) {
          const Tensor g = recorded_through_mask(gradients.of_output(), epilogue);
          gradients.set_as(plain.kept, plain,
                           !drop.defined()
                               ? g
                               : drop_on_tape(Op::kDropPath, g, drop.key, {drop.probability, g.numel() / g.size(0)}));
          return gradients.set(3, g);
        }
        epilogue.always_store = meets_earlier_gradient(gradients, epilogue);
        WithSums g = through_epilogue(gradients.of_output(), epilogue);
        if (drop.defined())
          g.partial_sums =
              dispatch(epilogue.x.device(), [&](auto backend) { return sums_behind_drop(backend, g, epilogue, drop); });
        // Unlike a ReLU's, another derivative must be applied just once.
        BackwardEpilogue rest = epilogue;
        if (g.values.impl().storage != gradients.of_output().impl().storage) rest.activation.reset();
        send_through_norm(g, rest, share, gradients, drop);
        gradients.set(3, g.values);
      });
}

}  // namespace mezzo
