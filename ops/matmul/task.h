#pragma once

#include <optional>
#include <vector>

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

// a * transpose(b), however the 16-bit GEMM that it stands for has its operands. At most one is E5M2.
struct Fp8Operands {
  Fp8Rows a;
  Fp8Rows b;
};

// a * b in a sum of GEMMs, which differ only in their inner size and in whether they are in FP8.
struct GemmTerm {
  Tensor a;
  Tensor b;
  int64_t inner;
  std::optional<Fp8Operands> fp8;  // whose bytes are a and b
};
// Those in FP8, and then the longest.
inline bool comes_before(const GemmTerm& one, const GemmTerm& other) {
  return std::pair(one.fp8.has_value(), one.inner) > std::pair(other.fp8.has_value(), other.inner);
}
inline constexpr size_t kMostGemmTerms = 6;

// The task of a pending matmul, or of a sum of them.
struct GemmTask {
  Tensor compute() const;
  // By the library, which rounds the sum after each term.
  void compute_in_turn(const Tensor& out) const;
  // The first is its own, and no other comes before it.
  std::vector<GemmTerm> terms() const;
  double flops() const;
  DType dtype() const { return fp8 ? DType::kFloat16 : a.dtype(); }
  // Only then can it be a part of a sum.
  bool runs_in_library() const;

  Gemm problem{};
  Tensor a;
  Tensor b;
  Shape shape;
  Tensor bias;
  Tensor addend;  // only if can_add_to(); in cuBLAS it joins the sum before that rounds
  std::vector<GemmTerm> more;
  std::optional<Fp8Operands> fp8;
  bool is_aside = false;  // on the side branch
};

// Its pending result.
Tensor add_gemm(const GemmTask& task);

// The two as one task, if they can be.
std::optional<GemmTask> sum_of(const GemmTask& first, const GemmTask& second);

// Of a batch of matrices. It is put off only so that a pattern can see it.
struct BatchedGemmTask {
  Tensor compute() const { return batched_gemm(a, b, {}, tf32); }

  Tensor a;
  Tensor b;
  bool tf32;
};

// For patterns: that op, after its casts and broadcasts. Its result is on the tape.
struct BatchedMatmulCall {
  using Result = Tensor;

  Tensor a;
  Tensor b;
};

// For patterns: the gradients of a linear layer's input and weight.
struct LinearGradientsCall {
  using Result = std::optional<std::pair<Tensor, Tensor>>;

  LinearShape sizes;
  Tensor dy;
  Tensor x;
  Tensor w;
};

// Forward writes the GEMM to `x`, and raises the overflow flag unless it is finite. Backward writes the GEMM
// times the derivative at `x` to `of_x`. Both write x's activation, if there is a tensor for it.
// With `up`, the activation is that of a gated unit, activation(x) * up. Forward then reads x, and the GEMM is `up`.
// A backward GEMM with no `of_x` only writes x.
struct ActivatedGemm {
  const GemmTask& product;
  Op activation;
  Tensor x;
  Tensor activated;
  Tensor of_x;
  Tensor up;
  Tensor of_up;
  // Optional, for a gated unit's forward: x is yet to be written by this, which has the same shape, and whose first
  // term has the same left operand.
  const GemmTask* gate = nullptr;
  Fp8Cast cast{};  // with that: the first turn of the result's straight cast
};

// Whether that GEMM can add to a tensor as it stores, at no cost.
bool can_add_to(const GemmTask& task, const Tensor& addend);

// How Mezzo's own kernel shares out its tiles. In all but the plain ping-pong, two blocks share each load of b.
enum class TileSchedule : uint8_t { kCooperative, kPingPongInPairs, kPingPong };

// That kernel, for compute capability 9.0. Backward returns the partial sums of `of_x`.
bool has_activating_kernel(Cuda, const GemmTask& task, bool backward);
Tensor multiply_and_activate(Cuda, const ActivatedGemm& task, TileSchedule schedule);

// A plain GEMM, and then a pass.
Tensor multiply_then_activate(Cuda, const ActivatedGemm& task);

// Whichever of those is fastest.
Tensor run_fastest(Cuda, const ActivatedGemm& task);

}  // namespace mezzo
