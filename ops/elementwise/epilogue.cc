#include "mezzo/ops/elementwise/epilogue.h"

#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/graph/sums.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/elementwise/patterns.h"

namespace mezzo {
namespace {

struct GainTaken final : Deferred {
  GainTaken(Tensor of, ThroughGain beyond) : dy(std::move(of)), through(std::move(beyond)) {}
  Tensor compute() const override { return dy; }

  Tensor dy;
  ThroughGain through;
};

}  // namespace

bool has_packed_rows(const Tensor& x, int64_t width) {
  return width % 8 == 0 && x.numel() > 0 && x.numel() < int64_t{1} << 33;
}

Tensor gradient_from_producer(Op op, const Tensor& x, const Tensor& dy, const StandIn& stand_in) {
  const auto producer = recipe_of<Producer>(dy);
  if (!producer || !x.defined() || !is_epilogue_activation(op, x, dy.dtype()) || node_of(x)) return {};
  const Tensor waiting = stand_in.pending();
  const Gate gate{.x = x, .activation = op, .activated = waiting.defined() ? empty_like(waiting) : Tensor()};
  const std::optional<WithSums> result = producer->compute_through(gate);
  if (!result) return {};
  if (waiting.defined()) fulfil(waiting, gate.activated);
  return with_sums(result->values, result->partial_sums);
}

std::pair<Tensor, Tensor> gradients_through_gain(const Tensor& dy, const Tensor& x, const Tensor& gain, DType dtype) {
  const int64_t width = gain.numel();
  const auto taken = recipe_of<GainTaken>(dy);
  ThroughGain through = taken ? taken->through : ThroughGain();
  if (taken && is_same(through.x, x) && is_same(through.gain, gain) && through.dx.dtype() == dtype) {
    materialize(dy);  // or it would hold dx
  } else {
    through.dx = pointwise(Op::kMultiply, dy, gain, dtype);
    const std::vector terms = {through.dx, pointwise(Op::kMultiply, dy, x)};
    through.sums = totals_of(evaluate({.stored = {through.dx}, .terms = terms, .width = width}), {2, width});
  }
  return {with_sums(through.dx, through.sums.view({1, 1, width})), through.sums.view(gain.shape(), width)};
}

Tensor with_gain_taken(const Tensor& dy, ThroughGain through) {
  return defer_like(dy, std::make_shared<GainTaken>(dy, std::move(through)));
}

}  // namespace mezzo
