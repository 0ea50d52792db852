#pragma once

#include <algorithm>
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/origin.h"
#include "mezzo/framework/graph/light_ops.h"
#include "mezzo/ops/elementwise/calls.h"

namespace mezzo {

// For the patterns that put one entry on the tape in the place of several. Those ops stay on the tape and pending, for
// whoever else uses their results.

// Blame and the numerics report must see the ops as they were written.
inline bool may_rewrite() { return thread_context().observer == nullptr; }

inline bool adds_halves(const PointwiseCall& call) {
  return call.rule.op == Op::kAdd && call.b.defined() && may_rewrite() && is_half(call.types.output) &&
         call.a.dtype() == call.types.output && call.b.dtype() == call.types.output;
}

// The ops that take the place of others follow their inputs' types, and have no sites: blame runs the written ones.
class [[nodiscard]] Replacement {
 public:
  explicit Replacement(Op op) : label_(thread_context().work, thread_context().work) {
    name_work(name_of(op));
    thread_context().work.settled = true;
    thread_context().work.pattern = {};
  }

 private:
  Scoped<WorkLabel> label_;
  PrecisionScope as_they_are_{PrecisionPolicy()};
};

// Walks back from a result, op by op.
struct Chain {
  // If that op made the tensor that the walk has reached, it goes on to that input of it.
  bool step_through(std::string_view op, size_t input = 0, bool in_any_shape = false) {
    while (op != "cast" && step_through("cast")) {
    }
    const std::shared_ptr<const Origin> found = origin_of(reached);
    if (!found || found->op != op || (found->shape != reached.shape() && !in_any_shape) ||
        !found->inputs.at(input).defined())
      return false;
    passed.push_back(std::exchange(reached, found->inputs[input]));
    origin = found;
    return true;
  }

  // Of the last step, which was a pointwise op.
  const MapRule& rule() const { return node_of(passed.back())->as<Pointwise>()->rule; }

  // What takes their place computes in FP32, so their overflow checks go.
  void drop_checks() const {
    for (const Tensor& result : passed) {
      if (const auto node = node_of(result)) node->awaits_check = false;
    }
  }

  Tensor reached;
  std::shared_ptr<const Origin> origin;  // of the last step
  std::vector<Tensor> passed;
};

// If a tensor on the way carries no gradient, as under NoGrad, the ops have another one than their replacement.
inline bool has_whole_tape(const Chain& chain, const Tensor& x) {
  return std::ranges::all_of(chain.passed, [&](const Tensor& each) { return requires_grad(each) == requires_grad(x); });
}

// A copy of the task that is pending on x, with its inputs() as they are for an op that bypasses x on the tape.
template <class Task>
std::optional<Task> bypass(const Tensor& x) {
  const TaskOf<Task> pending(x);
  if (!pending || (requires_grad(x) && !origin_of(x))) return std::nullopt;
  Task task = *pending;
  for (Tensor* input : task.inputs()) {
    if (input->defined() && !requires_grad(x)) *input = input->detach();
  }
  return task;
}

// Gives join(x, step) the op as a step of the epilogue of either operand, until it takes one.
Tensor join_either_operand(const PointwiseCall& call, Tensor (*join)(const Tensor& x, const Epilogue& step));

// x after that step, on the tape, if x is a pending batch norm whose pass can take it.
Tensor with_step_in_norm(const Tensor& x, const Epilogue& step);

}  // namespace mezzo
