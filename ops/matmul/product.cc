#include "mezzo/ops/matmul/product.h"

#include "mezzo/framework/graph/program.h"
#include "mezzo/ops/elementwise/patterns.h"
#include "mezzo/ops/matmul/routes.h"

namespace mezzo {
namespace {

bool can_activate(const PendingProduct& product, bool backward) {
  bool can = false;
  if_cuda(product.a.device(),
          [&](auto cuda) { can = has_activating_kernel(cuda, product.problem, product.a.dtype(), backward); });
  return can && !product.addend.defined() && execution().matmul_unit != MatmulUnit::kCudaCores;
}

Tensor run(const ActivatedProduct& task) {
  const auto label = task.product.as_its_op();
  const WorkScope scope(task.x.device());
  Tensor partial_sums;
  if_cuda(task.x.device(), [&](auto cuda) { partial_sums = run_fastest(cuda, task); });
  return partial_sums;
}

}  // namespace

bool can_add_to(const Gemm& problem, const Tensor& addend, DType dtype) {
  // Smaller products may take another route than cuBLAS.
  constexpr int64_t kLeastSide = 64;
  return addend.device().is_cuda() && is_half(dtype) && addend.dtype() == dtype &&
         execution().matmul_unit != MatmulUnit::kCudaCores && misaligned_sizes(problem, dtype).empty() &&
         std::min({problem.rows, problem.columns, problem.inner}) >= kLeastSide;
}

Tensor PendingProduct::compute() const {
  if (!addend.defined()) return product_of(problem, a, b, shape, bias);
  Tensor out = empty_like(addend);
  const WorkScope scope(out.device());
  if_cuda(out.device(), [&](auto cuda) { multiply_and_add(cuda, problem, a, b, addend, out); });
  return out;
}

bool PendingProduct::compute_checked(const Tensor& result) const {
  if (!can_activate(*this, false)) return false;
  const ActivatedProduct task{*this, Op::kRelu, empty_like(result)};
  run(task);
  fulfil(result, task.x);
  return true;
}

bool PendingProduct::compute_with_readers(const Tensor& result, const Request& request) const {
  const Tensor& y = request.stored[0];
  ActivatedProduct task{*this};
  std::vector<std::pair<Tensor, Tensor*>> outputs;
  if (const auto activation = activation_of(y);
      activation && is_same(activation->x, result) && !activation->dy.defined()) {
    task.activation = activation->op;
    outputs = {{result, &task.x}, {y, &task.activated}};
  } else if (const auto unit = gated_unit_of(y); unit && is_same(unit->up, result) && !is_same(unit->gate, result)) {
    std::tie(task.activation, task.x) = std::tie(unit->op, unit->gate);
    outputs = {{result, &task.up}, {y, &task.activated}};
  } else if (const auto back = gated_unit_gradients(y, request.siblings); back && is_same(back->dy, result)) {
    std::tie(task.activation, task.x, task.up) = std::tie(back->op, back->gate, back->up);
    outputs = {{y, &task.gated}, {back->of_up, &task.of_up}};
    if (back->result.defined()) outputs.emplace_back(back->result, &task.activated);
  }
  if (outputs.empty() || !can_activate(*this, outputs[0].second == &task.gated)) return false;
  for (const auto& [pending, memory] : outputs) *memory = empty_like(result);
  run(task);
  if (!task.gated.defined()) note_checked(y);
  for (const auto& [pending, memory] : outputs) fulfil(pending, *memory);
  return true;
}

std::optional<WithSums> PendingProduct::compute_through(const Gate& gate) const {
  // The kernel takes the slope at x itself, and knows no norm in between.
  if (!gate.activation || gate.coefficients.defined() || !can_activate(*this, true)) return std::nullopt;
  const ActivatedProduct task{*this, *gate.activation, gate.x, gate.activated, empty_like(gate.x)};
  return WithSums{task.gated, run(task)};
}

}  // namespace mezzo
