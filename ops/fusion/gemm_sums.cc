// Additions that a matmul does as it goes: of another matmul, and of an earlier gradient.

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/fusion/rewriting.h"

namespace mezzo {

// Both layers stay on the tape. Their results are never computed, unless somebody else reads them.
Tensor sum_linear_layers(const PointwiseCall& call) {
  const auto& [rule, a, b, types] = call;
  if (!adds_halves(call) || a.shape() != b.shape()) return {};
  const TaskOf<GemmTask> first(a);
  const TaskOf<GemmTask> second(b);
  std::optional<GemmTask> sum =
      first && second && origin_of(a) && origin_of(b) ? sum_of(*first, *second) : std::nullopt;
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
