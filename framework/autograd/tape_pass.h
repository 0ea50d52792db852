#pragma once

#include <unordered_set>

#include "mezzo/framework/autograd/node.h"

namespace mezzo {

// A walk back along the tape, as the backward functions see it.
class TapePass {
 public:
  using Filter = std::function<bool(const Node&)>;

  // It leaves out the entries behind `root` from which it would reach none of those that `is_goal` picks. With no
  // filter, the goals are all leaves.
  TapePass(const Node& root, Filter is_goal);
  virtual ~TapePass() = default;

  bool wants(const Node& node) const;
  // Whether some input of the node is wanted.
  bool goes_through(const Node& node) const { return !node.is_leaf() && !idle_.contains(node.sequence); }

  virtual bool is_recorded() const { return false; }
  // What has been sent to the node so far, if a backward function may take that in; and that it has.
  virtual Tensor sent_to(const Node&) const { return {}; }
  virtual void forget(const Node&) {}

 private:
  Filter is_goal_;
  std::unordered_set<uint64_t> idle_;
};

// For patterns: the sum of two gradients of one tensor, in their type. Nothing else reads the second.
struct GradientSumCall {
  using Result = Tensor;

  Tensor earlier;
  Tensor term;
};

// Throws InvalidInput, in the name of `op`, unless they go together. An undefined seed gives ones.
Tensor checked_seed(std::string_view op, const Tensor& output, const Tensor& seed);
// Calls the node's backward function as that op's work.
void run_backward_function(const Node& node, const std::function<void(Gradients&)>& function, Gradients& gradients);

}  // namespace mezzo
