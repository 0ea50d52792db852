#include "mezzo/framework/autograd/pending_sum.h"
#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/tensor/stand_in.h"
#include "mezzo/ops/elementwise/epilogue_kernels.h"
#include "mezzo/ops/reduce/kernels.h"
#include "mezzo/ops/shape/views.h"

namespace mezzo {
namespace {

// A gradient whose column sums came with it.
struct Summed final : Deferred {
  explicit Summed(WithSums of) : result(std::move(of)) {}
  Tensor compute() const override { return result.values; }

  WithSums result;
};

struct GainTaken final : Deferred {
  GainTaken(Tensor of, ThroughGain beyond) : dy(std::move(of)), through(std::move(beyond)) {}
  Tensor compute() const override { return dy; }

  Tensor dy;
  ThroughGain through;
};

bool is_same(const Tensor& a, const Tensor& b) {
  return a.impl().storage == b.impl().storage && a.impl().byte_offset == b.impl().byte_offset && a.shape() == b.shape();
}

Tensor totals_of(const Tensor& parts, const Shape& shape) {
  if (parts.size(0) == 1) return parts.view(shape);
  Tensor totals = Tensor::empty(shape, DType::kFloat32, parts.device());
  dispatch(parts.device(), [&](auto backend) { sum_rows(backend, parts, totals); });
  return totals;
}

// It takes in a sum or a change of type that is pending on dy.
Tensor run_gate_on(const Tensor& dy, GatePass pass) {
  pass.dy = before_widening(dy);
  if (const auto sum = recipe_of<PendingSum>(pass.dy)) {
    pass.g = empty_like(dy);
    pass.dy = sum->later;
    pass.other = sum->earlier;
  }
  Tensor parts = dispatch(dy.device(), [&](auto backend) { return run_gate(backend, pass); });
  if (pass.g.defined()) fulfil(dy, pass.g);
  return parts;
}

WithSums through_activation(const Tensor& dy, const Gate& gate) {
  if (const auto producer = recipe_of<Producer>(dy)) {
    if (std::optional<WithSums> result = producer->compute_through(gate)) return *std::move(result);
  }
  const Tensor dx = empty_like(gate.x);
  return {
      dx,
      run_gate_on(
          dy,
          {.width = dx.size(-1), .x = gate.x, .activation = gate.activation, .out = dx, .activated = gate.activated})};
}

// Undefined unless they came with it, or come with computing it.
Tensor partial_sums_of(const Tensor& dy) {
  if (const auto summed = recipe_of<Summed>(dy)) return summed->result.partial_sums;
  if (const auto pending = recipe_of<PendingActivation>(dy); pending && pending->dy.defined()) {
    const auto label = pending->as_its_op();
    const WithSums result = through_activation(pending->dy, {.x = pending->x, .activation = pending->op});
    fulfil(dy, result.values);
    return result.partial_sums;
  }
  const View view = view_of(dy);
  return view.is_contiguous() ? view.partial_sums : Tensor();
}

bool awaits_cast(const Tensor& x) {
  const auto producer = recipe_of<Producer>(x);
  return producer && producer->awaits_cast();
}

// Its place in the epilogue's order.
int rank_of_last_part(const Epilogue& epilogue) {
  return epilogue.residual.defined() ? 2 : epilogue.gain.defined() ? 1 : 0;
}

// In one pass with a shift that is pending on x, if backward can do without x.
std::optional<WithSums> activate_shifted(Op op, const Tensor& x) {
  const auto earlier = recipe_of<PendingEpilogue>(x);
  if (!earlier || rank_of_last_part(earlier->epilogue) > 0 || earlier->x.dtype() != x.dtype() ||
      earlier->x.shape() != x.shape() || (op != Op::kRelu && is_recording(x)))
    return std::nullopt;
  const EpiloguePass pass{earlier->x, {.shift = earlier->epilogue.shift, .activation = op}, empty_like(x)};
  dispatch(x.device(), [&](auto backend) { run_epilogue(backend, pass); });
  return WithSums{pass.out};
}

}  // namespace

bool has_packed_rows(const Tensor& x, int64_t width) {
  return width % 8 == 0 && x.numel() > 0 && x.numel() < int64_t{1} << 33;
}

Tensor PendingActivation::compute() const {
  if (dy.defined()) return through_activation(dy, {.x = x, .activation = op}).values;
  const EpiloguePass pass{x, {.activation = op}, empty_like(x)};
  dispatch(x.device(), [&](auto backend) { run_epilogue(backend, pass); });
  return pass.out;
}

Tensor PendingEpilogue::compute() const {
  const EpiloguePass pass{x, epilogue, Tensor::empty(x.shape(), dtype, x.device())};
  dispatch(x.device(), [&](auto backend) { run_epilogue(backend, pass); });
  return pass.out;
}

Tensor PendingEpilogue::compute_as(const Tensor& result, DType narrow) const {
  const auto label = as_its_op();
  const EpiloguePass pass{x, epilogue, empty_like(result), Tensor::empty(x.shape(), narrow, x.device())};
  dispatch(x.device(), [&](auto backend) { run_epilogue(backend, pass); });
  fulfil(result, pass.out);
  return pass.narrow;
}

Tensor defer_step(const Tensor& x, const Epilogue& step, DType dtype) {
  const auto earlier = recipe_of<PendingEpilogue>(x);
  const bool extends = earlier && rank_of_last_part(earlier->epilogue) < rank_of_last_part(step);
  if (!may_defer(x) || !has_packed_rows(x, x.size(-1)) || !(extends || is_unchecked(x))) return {};
  auto recipe = std::make_shared<PendingEpilogue>();
  recipe->x = extends ? earlier->x : x.detach();
  recipe->dtype = dtype;
  Epilogue& all = recipe->epilogue = extends ? earlier->epilogue : Epilogue();
  if (step.shift.defined()) all.shift = step.shift;
  if (step.gain.defined()) std::tie(all.gain, all.type_of_product) = std::pair(step.gain, dtype);
  if (step.residual.defined()) {
    materialize(step.residual);  // or a long stream of sums would be computed by one deep recursion
    std::tie(all.residual, all.type_of_sum) = std::pair(step.residual, dtype);
  }
  return defer(x.shape(), dtype, x.device(), std::move(recipe));
}

Tensor activate(Op op, const Tensor& x) {
  const auto producer = recipe_of<Producer>(x);
  const auto earlier = recipe_of<PendingEpilogue>(x);
  const bool holds_no_mask = is_unchecked(x) || (earlier && !earlier->epilogue.residual.defined());
  if (!may_defer(x) || !is_half(x.dtype()) || x.rank() == 0 || !has_packed_rows(x, x.size(-1)) || !holds_no_mask)
    return {};
  const auto recipe = std::make_shared<PendingActivation>(op, x.detach());
  const std::optional<WithSums> produced =
      producer ? producer->compute_with(x, {.activation = op}) : activate_shifted(op, x);
  if (!produced && !awaits_cast(x)) materialize(x);
  const Tensor y = produced ? produced->values : op == Op::kRelu ? recipe->compute() : defer_like(x, recipe);
  StandIn stand_in;
  if (op != Op::kRelu && is_recording(x)) stand_in.offer(y, recipe);
  // ReLU's slope shows in its output, which the next op keeps anyway.
  return record(name_of(op), Sight::kWatches, y, {x},
                [op, stand_in, kept = op == Op::kRelu ? y : recipe->x](Gradients& gradients) {
                  const Gate gate{.x = kept, .activation = op, .activated = stand_in.claim()};
                  const Tensor& dy = gradients.of_output();
                  const bool can_wait =
                      !gate.activated.defined() && (!any_recipe_of(dy) || awaits_cast(dy)) && !is_shared(dy);
                  gradients.set(0, can_wait ? defer_like(kept, std::make_shared<PendingActivation>(op, kept, dy))
                                            : with_sums(through_activation(dy, gate)));
                });
}

std::pair<Tensor, Tensor> gradients_through_gain(const Tensor& dy, const Tensor& x, const Tensor& gain, DType dtype) {
  const int64_t width = gain.numel();
  const auto taken = recipe_of<GainTaken>(dy);
  ThroughGain through = taken ? taken->through : ThroughGain();
  if (taken && is_same(through.x, x) && is_same(through.gain, gain) && through.dx.dtype() == dtype) {
    materialize(dy);  // or it would hold dx
  } else {
    through.dx = Tensor::empty(x.shape(), dtype, x.device());
    through.sums = totals_of(run_gate_on(dy, {.width = width, .x = x, .gain = gain, .out = through.dx}), {2, width});
  }
  return {with_sums({through.dx, through.sums.view({1, 1, width})}), through.sums.view(gain.shape(), width)};
}

Tensor with_gain_taken(const Tensor& dy, ThroughGain through) {
  return defer_like(dy, std::make_shared<GainTaken>(dy, std::move(through)));
}

Tensor with_sums(const WithSums& result) { return defer_like(result.values, std::make_shared<Summed>(result)); }

Tensor column_sums(const Tensor& dy, const Shape& shape) {
  // Fewer rows take a single launch of the plain sum.
  constexpr int64_t kManyRows = 1024;
  const int64_t width = make_unfilled(shape, DType::kFloat32, {}).numel();
  if (const Tensor parts = partial_sums_of(dy); parts.defined() && parts.size(-1) == width)
    return totals_of(parts, shape);
  if (has_packed_rows(dy, width) && (dy.numel() > kManyRows * width || recipe_of<PendingSum>(dy)))
    return totals_of(run_gate_on(dy, {.width = width}), shape);
  Tensor totals = Tensor::empty(shape, DType::kFloat32, dy.device());
  dispatch(dy.device(), [&](auto backend) { sum_rows(backend, dy, totals); });
  return totals;
}

}  // namespace mezzo
