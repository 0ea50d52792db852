// Additions that a matmul does as it goes: of another matmul, and of an earlier gradient.

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/fusion/rewriting.h"
#include "mezzo/ops/matmul/matmul.h"

namespace mezzo {
namespace {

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

Tensor sum_input_gradients(const GradientSumCall& call) {
  const TaskOf<GemmTask> gemm(call.term);
  // One reader is the cast that widens it.
  const auto is_read_elsewhere = [](const Tensor& x) { return x.impl().storage->readers > 1; };
  if (!gemm || is_read_elsewhere(call.term) || light_node_of(call.earlier)) return {};
  const TaskOf<GemmTask> other(call.earlier);
  std::optional<GemmTask> sum = other && !is_read_elsewhere(call.earlier) ? sum_of(*other, *gemm) : std::nullopt;
  if (!sum && !can_add_to(*gemm, call.earlier)) return {};
  if (!sum) materialize(sum.emplace(*gemm).addend = call.earlier);
  sum->shape = call.term.shape();
  const auto label = gemm.as_its_op();
  return add_gemm(*sum);
}

}  // namespace mezzo
