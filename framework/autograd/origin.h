// Lets a pattern find ops that were written out, and put one op in their place before anything has run. Those ops stay
// on the tape and pending, for whoever else uses their results.

#pragma once

#include <functional>
#include <string>
#include <vector>

#include "mezzo/framework/kernels/op.h"
#include "mezzo/framework/tensor/deferred.h"

namespace mezzo {

// The op that made a pending tensor, and its inputs with their places on the tape.
struct Origin {
  std::string op;
  std::vector<Tensor> inputs;
  Shape shape;  // before any reshape()
};
// Null unless x is still pending, and is the very handle that the op, or a reshape() of it, returned.
std::shared_ptr<const Origin> origin_of(const Tensor& x);

// A tuned kernel that is put off only so that a pattern can see it.
struct PendingCall final : Deferred {
  explicit PendingCall(std::function<Tensor()> work, const Tensor& unchecked_input = {});
  Tensor compute() const override;
  bool keeps_origin() const override { return true; }

  std::function<Tensor()> call;
  // A node that checks that input for an overflow, even if the result is discarded.
  Tensor guard;
};

// From an op's inputs, it gives tensors on the tape that the op then takes for its result or for its inputs; the op
// says which. It gives none if it does not apply.
using Rewrite = std::vector<Tensor> (*)(const std::vector<Tensor>& inputs);
// At start-up only; ops/fusion has the table.
void add_rewrite(Op op, Rewrite rewrite);
// By the first that applies.
std::vector<Tensor> rewritten(Op op, const std::vector<Tensor>& inputs);

}  // namespace mezzo
