#include "mezzo/ops/softmax/masked.h"

#include <algorithm>
#include "mezzo/framework/amp/op_interior.h"
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/by_products.h"
#include "mezzo/framework/graph/recompute.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/softmax.h"

namespace mezzo {

namespace {

struct KnownToBeAdded {};

// It waits for the device, so it looks once, and not while a step is being recorded.
bool is_ones_and_zeros(const Tensor& mask) {
  const Tensor base = view_of(mask).base;
  if (is_learned(mask) || capturing() || thread_context().work.settled || mask.device().is_planned() ||
      by_product_of<KnownToBeAdded>(base) != nullptr)
    return false;
  const OutsideGraph no_op;
  const std::vector<float> values = (node_of(base) ? second_result(base) : base).values();
  const auto ones = std::ranges::count(values, 1);
  if (ones == std::ssize(values)) return false;  // it hides nothing, however it is meant
  if (ones > 0 && ones + std::ranges::count(values, 0) == std::ssize(values)) return true;
  attach(base, KnownToBeAdded{});
  return false;
}

}  // namespace

void check_mask(std::string_view op, const Tensor& mask, const Shape& scores, Device device) {
  require(is_floating(mask.dtype()) && mask.device() == device,
          "{}: the mask must be floating-point on {}, not {} on {}; it is added to the scores", op, device.name(),
          name_of(mask.dtype()), mask.device().name());
  require(broadcast_shape(mask.shape(), scores) == scores,
          "{}: a mask of shape {} does not repeat into scores of shape {}", op, mask.shape(), scores);
  require(!is_ones_and_zeros(mask),
          "{}: the mask holds only 1 and 0, and it is added to the scores, so it would hide nothing. Pass "
          "log(mask) to hide where it is 0",
          op);
}

Tensor as_bias(const Tensor& mask) {
  Tensor bias = where(mask > -INFINITY, clamp(mask, kMasked * 0.99F, INFINITY), mask);
  attach(bias, KnownToBeAdded{});
  return bias;
}

SplitMask split_of(const Tensor& mask, MaskRule rule, DType dtype, int64_t multiple) {
  check_if_unchecked(mask);
  const auto with_rows_of = [&](int64_t width) {
    Shape shape = mask.shape();
    shape.back() = width;
    if (rule.repeats > 1) shape[shape.size() - 2] = rule.repeats;
    return Tensor::empty(shape, dtype, mask.device());
  };
  SplitMask split{with_rows_of(round_up(mask.size(-1), multiple)), with_rows_of(1)};
  dispatch(mask.device(), [&](auto backend) { split_mask(backend, mask, rule, split); });
  return split;
}

Tensor probabilities_of(const Tensor& scores, const SplitMask& mask) {
  if (!mask.bias.defined()) return softmax(scores);
  return softmax(scores.to(DType::kFloat32) + mask.bias) * mask.alive;
}

Tensor gradient_of_scores(const Tensor& probabilities, const Tensor& dy, DType dtype) {
  Tensor dx = Tensor::empty(dy.shape(), dtype, dy.device());
  dispatch(dy.device(), [&](auto backend) { softmax_gradient(backend, probabilities, dy, dx); });
  return dx;
}

Tensor masked_softmax(const Tensor& logits, const Tensor& mask) {
  if (is_graph_read())
    return as_node({"masked_softmax", {logits, mask}, {{"masked", kMasked}}},
                   [&] { return masked_softmax(logits, mask); });
  const OpTypes types = types_for(Op::kSoftmax, {logits});
  require(logits.rank() >= 1, "softmax: a scalar has no axis to take it over");
  check_mask("softmax", mask, logits.shape(), logits.device());
  if (logits.numel() == 0) return record_constant(name_of(Op::kSoftmax), logits.shape(), types.output, {logits});
  const Tensor x = cast(logits, types.input);
  const Tensor y = [&] {
    const OpInterior interior;
    const Tensor whole_rows = expand(mask, *broadcast_shape(mask.shape(), {x.size(-1)}));
    return probabilities_of(x, split_of(whole_rows, {}, DType::kFloat32));
  }();
  // A fixed mask is no input on the tape, or blame would take its -inf for bad data.
  return record(name_of(Op::kSoftmax), OverflowCheck::kWatches, y, {x, requires_grad(mask) ? mask : Tensor()},
                [y, types, shape = mask.shape()](Gradients& gradients) {
                  const Tensor dx = gradient_of_scores(y, gradients.of_output(), types.input);
                  gradients.set(0, dx);
                  if (gradients.wanted(1)) gradients.set(1, sum_to_shape(dx, shape));
                });
}

}  // namespace mezzo
