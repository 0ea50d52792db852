// Additions that a matmul does as it goes: of another matmul, and of a 1x1 convolution's bias.

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/fusion/rewriting.h"
#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

bool adds_halves(const PointwiseCall& call) {
  return call.rule.op == Op::kAdd && call.b.defined() && may_rewrite() && is_half(call.types.output) &&
         call.a.dtype() == call.types.output && call.b.dtype() == call.types.output;
}

// A pending matmul, and a constant that multiplies it.
struct ScaledGemm {
  explicit ScaledGemm(const Tensor& x) : chain{x} {
    if (chain.step_through(name_of(Op::kScale))) factor = chain.rule().b;
    layer = origin_of(chain.reached);
  }

  // As in LoRA, the factor can go on a much narrower input. One that is far from 1 would move that out of range.
  bool is_valid() const {
    const TaskOf<GemmTask> gemm(chain.reached);
    if (!gemm || !layer || chain.passed.size() > (factor != 1 ? 1 : 0)) return false;
    return factor == 1 || (layer->op == name_of(Op::kLinear) && layer->shape == chain.reached.shape() &&
                           !gemm->bias.defined() && 4 * gemm->problem.inner <= gemm->problem.columns &&
                           std::abs(std::log2(std::abs(factor))) <= 4 && has_whole_tape(chain, chain.reached));
  }

  Tensor as_one_matmul() const {
    if (factor == 1) return chain.reached;
    chain.drop_checks();
    const Replacement replacement(Op::kLinear);
    return linear(layer->inputs[0] * factor, layer->inputs[1]);
  }

  Chain chain;
  float factor = 1;
  std::shared_ptr<const Origin> layer;
};

Tensor as_linear_layer(const Tensor& y, const Tensor& bias) {
  const TaskOf<ConvPassTask> conv(y);
  const std::shared_ptr<const Origin> origin = origin_of(y);
  if (!conv || !origin || origin->shape != y.shape() || bias.shape() != Shape{y.size(-1)} || !is_learned(bias))
    return {};
  // Of one pixel, as in squeeze-and-excite, the weight's gradient is better left on the side branch.
  const ConvGeometry& geometry = conv->task.geometry;
  if (!geometry.is_pointwise(1) || geometry.out_pixels() == geometry.batch) return {};
  const Replacement replacement(Op::kLinear);
  return linear(origin->inputs[0], reshape(origin->inputs[1], {geometry.out_channels, geometry.in_channels}), bias);
}

}  // namespace

// Both layers stay on the tape. Their results are never computed, unless somebody else reads them.
Tensor sum_linear_layers(const PointwiseCall& call) {
  if (!adds_halves(call) || call.a.shape() != call.b.shape()) return {};
  const ScaledGemm first(call.a);
  const ScaledGemm second(call.b);
  const auto sum_of_results = [](const Tensor& a, const Tensor& b) {
    return sum_of(*TaskOf<GemmTask>(a), *TaskOf<GemmTask>(b));
  };
  if (!first.is_valid() || !second.is_valid() || !sum_of_results(first.chain.reached, second.chain.reached)) return {};
  const Tensor a = first.as_one_matmul();
  const Tensor b = second.as_one_matmul();
  std::optional<GemmTask> sum = TaskOf<GemmTask>(a) && TaskOf<GemmTask>(b) ? sum_of_results(a, b) : std::nullopt;
  if (!sum) return {};
  sum->shape = a.shape();
  return record(name_of(Op::kAdd), OverflowCheck::kSpreads, add_gemm(*sum), {a, b}, [](Gradients& gradients) {
    gradients.pass_on(0);
    gradients.pass_on(1);
  });
}

// So it has a linear layer's patterns too.
Tensor pointwise_convolution_as_linear(const PointwiseCall& call) {
  return adds_halves(call) ? as_linear_layer(call.a, call.b) : Tensor();
}

}  // namespace mezzo
