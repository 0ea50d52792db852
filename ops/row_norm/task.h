#pragma once

#include <memory>
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/ops/row_norm/kernels.h"

namespace mezzo {

// What both directions of a row norm share.
struct RowNormState {
  // Held rows may have a cast in place of `out`.
  void run_into(const Tensor& out, const Fp8Cast& cast = {});
  Tensor run(DType dtype);
  void send_back(Gradients& gradients);

  RowNorm norm;
  bool on_tape = false;
  // In place of ops that were written out, so a scale and a bias may yet follow.
  bool is_rewritten = false;
  bool has_run = false;
  // Of its prologue. That scale's backward pass is likely to read dx next.
  ThroughScale branch;
};

// A norm that waits to see what its reader wants, or that is recomputed. Its result is unchecked in any type.
struct RowNormTask {
  Tensor compute() const { return state->run(dtype); }

  std::shared_ptr<RowNormState> state;
  DType dtype;
  mutable Tensor narrow;  // the result in fewer bits, for a second reader
};

void allow_recomputation(const Tensor& result, const std::shared_ptr<RowNormState>& state);

// The result on the tape. Its type is x's, unless it is rewritten.
Tensor submit_row_norm(const RowNormRule& rule, const Tensor& x, const Tensor& weight, const Tensor& bias,
                       std::optional<DType> rewritten_as = {});

// Of simpler ops, for gradients(). The inputs are x, the weight and the bias. With `groups` it is a group norm.
Tensor plain_row_norm(Op op, const std::vector<Tensor>& inputs, float epsilon, int64_t groups = 0);

// For patterns: normalize_held_rows(). Its result is the prologue that it ran.
struct HeldRowsCall {
  using Result = std::optional<EpiloguePass>;

  const RowNorm& norm;
  const Tensor& out;
  const Fp8Cast& cast;
};

}  // namespace mezzo
