#include "mezzo/ops/matmul/product.h"

namespace mezzo {
namespace {

bool can_activate(const PendingProduct& product, bool backward) {
  bool can = false;
  if_cuda(product.a.device(),
          [&](auto cuda) { can = has_activating_kernel(cuda, product.problem, product.a.dtype(), backward); });
  return can && execution().matmul_unit != MatmulUnit::kCudaCores;
}

Tensor run(const ActivatedProduct& task) {
  const auto label = task.product.as_its_op();
  const WorkScope scope(task.x.device());
  Tensor partial_sums;
  if_cuda(task.x.device(), [&](auto cuda) { partial_sums = run_fastest(cuda, task); });
  return partial_sums;
}

}  // namespace

bool PendingProduct::compute_checked(const Tensor& result) const {
  if (!can_activate(*this, false)) return false;
  const ActivatedProduct task{*this, Op::kRelu, empty_like(result)};
  run(task);
  fulfil(result, task.x);
  return true;
}

std::optional<WithSums> PendingProduct::compute_with(const Tensor& result, const Epilogue& epilogue) const {
  if (!epilogue.activation || !can_activate(*this, false)) return std::nullopt;
  const ActivatedProduct task{*this, *epilogue.activation, empty_like(result), empty_like(result)};
  run(task);
  fulfil(result, task.x);
  return WithSums{task.activated};
}

std::optional<WithSums> PendingProduct::compute_through(const Gate& gate) const {
  // The kernel takes the slope at x itself, and knows no norm in between.
  if (!gate.activation || gate.coefficients.defined() || !can_activate(*this, true)) return std::nullopt;
  const ActivatedProduct task{*this, *gate.activation, gate.x, gate.activated, empty_like(gate.x)};
  return WithSums{task.gated, run(task)};
}

}  // namespace mezzo
