#pragma once

#include <span>

#include <variant>
#include "mezzo/ops/elementwise/epilogue.h"
#include "mezzo/ops/elementwise/fp8_cast.h"
#include "mezzo/ops/matmul/gemm.h"

namespace mezzo {

// Bytes [rows, inner], with zeros that pad each row. They stand for their values times the FP32 scalar.
struct Fp8Rows {
  Tensor bytes;
  Tensor inverse_scale;
  Fp8Format format;
};

// What a cast can compute as it loads, so that its matrix is never stored.
using Fp8Prologue = std::variant<Activation, NormalizedRows>;

struct Fp8Job {
  Fp8Cast cast;
  Tensor matrix;
  bool had_first_turn = false;  // in the kernel that makes the matrix
  std::optional<Fp8Prologue> prologue;
};
// Up to three casts, which share their launches. If one has an activation's gradient as its prologue, this returns the
// partial sums of that matrix's columns.
Tensor cast_to_fp8(Cpu, std::span<const Fp8Job> jobs);
Tensor cast_to_fp8(Cuda, std::span<const Fp8Job> jobs);

// Tensor Cores add FP8 products with fewer bits than FP32 has. A longer sum moves its parts to FP32 as it goes.
inline constexpr int64_t kLongestQuickSum = 5120;

// out = a * transpose(b) + bias, in FP16. At most one of them is E5M2.
void multiply_fp8(Cpu, const Fp8Rows& a, const Fp8Rows& b, const Tensor& out, const Tensor& bias);
void multiply_fp8(Cuda, const Fp8Rows& a, const Fp8Rows& b, const Tensor& out, const Tensor& bias);

inline Gemm problem_of(const Fp8Rows& a, const Fp8Rows& b) {
  return {a.bytes.size(0), b.bytes.size(0), a.bytes.size(1), false, true, false};
}

// Such a product with casts on the way out, of which any may be unwanted.
// Forward writes it to x, raises the overflow flag unless it is finite, and takes the first turn of `activated`.
// Backward, where a is E5M2, casts the product times the derivative at x, and x's activation too.
struct ActivatedFp8Gemm {
  bool is_backward() const { return !a.format.is_e4m3(); }

  Fp8Rows a;
  Fp8Rows b;
  Tensor bias;
  Op activation;
  Tensor x;
  Fp8Cast activated;  // straight in forward, and transposed in backward
  Fp8Cast of_x;
};
// Mezzo's own kernel, for compute capability 9.0. Backward returns the partial sums of what it gated.
bool has_activating_fp8_kernel(Cuda, const Gemm& problem);
Tensor multiply_and_activate(Cuda, const ActivatedFp8Gemm& task);

}  // namespace mezzo
