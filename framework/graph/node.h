// The lazy graph of light ops: pointwise ops, casts, views and concatenation. Each adds a node and computes nothing.
// Whoever reads a node's tensor runs it, with all that is pending behind it, as one kernel; see evaluate.h.

#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "mezzo/framework/kernels/map.h"
#include "mezzo/framework/kernels/strided.h"
#include "mezzo/framework/tensor/deferred.h"

namespace mezzo {

// Of the operands a, b and third of a Map. Those that are shorter than the result repeat.
struct Pointwise {
  MapRule rule{};
  // Backward needs none: an inf there reaches a parameter's gradient.
  std::optional<MapWatch> watch;
  bool is_cast = false;  // so the rule leaves a as it is
  // With a key, b is dropout's factor.
  Tensor key;
  DropRule drop{};
};

// Of one operand, the base.
struct Strided {
  Layout layout;
  // No user has a handle to the base, so a tensor may share its memory.
  bool is_private = false;
  bool rest_is_zero = false;  // of the base
};

// Each operand lies at its place along the axis, with zeros in any gaps.
struct Concatenation {
  int axis;
  std::vector<int64_t> begins;
};

// It sees its result and operands as flat arrays, so a reshape is no node.
class GraphNode final : public Deferred, public std::enable_shared_from_this<GraphNode> {
 public:
  using Kind = std::variant<Pointwise, Strided, Concatenation>;

  GraphNode(Kind kind, std::vector<Tensor> inputs, Shape of_result, DType type);
  ~GraphNode() override;
  GraphNode(const GraphNode&) = delete;
  GraphNode& operator=(const GraphNode&) = delete;

  Tensor compute() const override;
  bool takes_any_shape() const override { return true; }
  bool keeps_origin() const override { return true; }

  // Null if it is of another kind.
  template <class T>
  const T* as() const {
    return std::get_if<T>(&op);
  }
  // A new pending tensor with this node's result.
  Tensor result() const;
  // Whether it, and what is pending behind it, is more than one kernel should hold.
  bool is_too_large() const;

  const Kind op;
  const std::vector<Tensor> operands;
  const Shape shape;
  const DType dtype;
  const Device device;
  // No kernel has looked at all its elements for an overflow yet. One that recomputes it need not look again.
  mutable bool awaits_check;
};

// Null unless a node is pending on x.
std::shared_ptr<const GraphNode> node_of(const Tensor& x);

// These return a pending tensor; with fusion off, a computed one. None is on the tape.
Tensor add_node(GraphNode::Kind op, std::vector<Tensor> operands, const Shape& shape, DType dtype);
Tensor pointwise(const Pointwise& op, std::vector<Tensor> operands, const Shape& shape, DType dtype);
// In a's shape, and with no watch.
Tensor pointwise(Op op, const Tensor& a, const Tensor& b, DType dtype = DType::kFloat32);
Tensor pending_cast(const Tensor& x, DType dtype, const std::optional<MapWatch>& watch = {});
Tensor dropped(const Tensor& x, const Tensor& key, DropRule rule);

// Returns `result`, computed unless it is part of a model and its inputs cannot change unannounced.
Tensor settled(Tensor result, const std::vector<Tensor>& inputs);

// A hint that x has a reader outside the graph. The kernel that computes it then stores it, unless that costs more
// than computing it again.
void expect_reuse(const Tensor& x);

// The two terms, if x is a pending sum of gradients of its own shape.
std::optional<std::pair<Tensor, Tensor>> terms_of(const Tensor& x);
// The same values, in the narrower type that they are yet to be widened from, if there is one.
Tensor before_widening(const Tensor& x);

}  // namespace mezzo
