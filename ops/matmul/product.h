#pragma once

#include "mezzo/ops/elementwise/epilogue.h"
#include "mezzo/ops/matmul/gemm.h"

namespace mezzo {

// A product that waits to see whether an activation follows it, or lies behind it in backward.
struct PendingProduct final : Producer {
  Tensor compute() const override;
  bool compute_checked(const Tensor& result) const override;
  bool keeps_origin() const override { return is_forward; }
  bool takes_any_shape() const override { return is_forward; }
  bool awaits_stand_in() const override { return any_recipe_of(a) || any_recipe_of(b); }
  bool compute_with_readers(const Tensor& result, const Request& request) const override;
  std::optional<WithSums> compute_through(const Gate& gate) const override;

  Gemm problem{};
  Tensor a;
  Tensor b;
  Shape shape;
  Tensor bias;
  bool is_forward = !thread_context().work.backward;
  Tensor addend;  // only if can_add_to(); it joins the sum before that rounds
};

// Forward writes the product to `x`, and raises the overflow flag unless it is finite. Backward writes the product
// times the slope at `x` to `gated`. Both write x's activation, if there is a tensor for it.
// With `up`, the activation is that of a gated unit, activation(x) * up. Forward then reads x, and the product is `up`.
struct ActivatedProduct {
  const PendingProduct& product;
  Op activation;
  Tensor x;
  Tensor activated;
  Tensor gated;
  Tensor up;
  Tensor of_up;
};

// Whether that product can add to a tensor as it stores, at no cost.
bool can_add_to(const Gemm& problem, const Tensor& addend, DType dtype);

// Mezzo's own kernel, for compute capability 9.0. With `in_pairs`, two blocks share each load of b. Backward returns
// the partial sums of `gated`.
bool has_activating_kernel(Cuda, const Gemm& problem, DType dtype, bool backward);
Tensor multiply_and_activate(Cuda, const ActivatedProduct& task, bool in_pairs);

// A plain product, and then a pass.
Tensor multiply_then_activate(Cuda, const ActivatedProduct& task);

// Whichever of those is fastest.
Tensor run_fastest(Cuda, const ActivatedProduct& task);

}  // namespace mezzo
