#pragma once

#include <span>
#include <variant>

#include "mezzo/ops/elementwise/fp8_cast.h"
#include "mezzo/ops/matmul/task.h"

namespace mezzo {

// What a cast can compute as it loads, so that its matrix is never stored.
using Fp8Prologue = std::variant<Activation, GatedUnit, NormalizedRows>;

struct Fp8Job {
  Fp8Cast cast;
  Tensor matrix;                // with fewer rows than the cast, zeros follow it
  bool had_first_turn = false;  // in the kernel that makes the matrix
  std::optional<Fp8Prologue> prologue;
};
// Up to three casts, which share their launches. If one has an activation's gradient as its prologue, this returns the
// partial sums of that matrix's columns.
Tensor cast_to_fp8(Cpu, std::span<const Fp8Job> jobs);
Tensor cast_to_fp8(Cuda, std::span<const Fp8Job> jobs);

// With dy, it casts both gradients, and the result if that is wanted.
struct GatedCasts {
  GatedUnit unit;
  Tensor dy;
  Fp8Cast result{};
  Fp8Cast of_gate{};
  Fp8Cast of_up{};
  bool had_first_turn = false;
};
void cast_gated_unit(Cuda, const GatedCasts& casts);

// Tensor Cores add FP8 products with fewer bits than FP32 has. A longer sum moves its parts to FP32 as it goes.
inline constexpr int64_t kLongestQuickSum = 5120;

// Each row of `to` gets a column of bytes, from that one on, and then zeros.
void transpose_fp8(Cpu, const Tensor& from, int64_t first_column, const Tensor& to);
void transpose_fp8(Cuda, const Tensor& from, int64_t first_column, const Tensor& to);

// out = a * transpose(b) + bias + addend, in FP16. Only a GPU takes an addend, which may be `out`, or an a whose
// rows are longer than those of b.
void multiply_fp8(Cpu, const Fp8Operands& operands, const Tensor& out, const Tensor& bias, const Tensor& addend);
void multiply_fp8(Cuda, const Fp8Operands& operands, const Tensor& out, const Tensor& bias, const Tensor& addend);

inline Gemm problem_of(const Fp8Operands& of) {
  return {of.a.bytes.size(0), of.b.bytes.size(0), of.b.bytes.size(1), false, true, false};
}

// Such a product with casts on the way out.
// Forward writes it to x, raises the overflow flag unless it is finite, and takes the first turn of `activated`.
// Backward, where a is E5M2, casts the product times the derivative at x, and x's activation if that is wanted.
struct ActivatedFp8Gemm {
  bool is_backward() const { return product.fp8 && !product.fp8->a.format.is_e4m3(); }

  const GemmTask& product;
  Op activation;
  Tensor x;
  Fp8Cast activated;  // straight in forward, and transposed in backward
  Fp8Cast of_x;
  // Optional, in backward: the activation is then that of a gated unit, activation(x) * up.
  Tensor up;
  Fp8Cast of_up{};
};
// Mezzo's own kernel, for compute capability 9.0. Backward with no `up` returns the partial sums of `of_x`.
bool has_activating_fp8_kernel(Cuda, const GemmTask& task);
Tensor multiply_and_activate(Cuda, const ActivatedFp8Gemm& task);

}  // namespace mezzo
