#pragma once

#include <any>
#include <functional>
#include <optional>
#include <vector>
#include "mezzo/framework/runtime/util/scoped.h"
#include "mezzo/framework/runtime/work.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

// The lazy graph. An op checks its shapes, adds a node and returns a pending tensor; whoever reads that runs the node.
// Light ops (light_ops.h) share generated kernels. Any other node has a task: the arguments of its op's tuned kernel,
// with a compute() that runs it. No node knows another: what fuses with a tuned kernel is in patterns.h.

// How long a node can stay pending. Each includes those before it.
enum class Laziness : uint8_t {
  kTwoOps,    // its neighbours may join its kernel
  kOnTape,    // and it keeps its Origin, so they may join its backward pass
  kAnyOps,    // behind any number of light ops and views, so that a pattern may replace them all
  kAnyShape,  // through a reshape too
};

struct NodeTraits {
  Laziness laziness = Laziness::kTwoOps;
  // One pass gives its result again, from tensors that backward keeps anyway.
  bool is_cheap = false;
  // Its op's backward pass computes it on the way.
  bool runs_in_backward = false;
  // For a leaf's gradient: whether it costs less later, and for how many tuned entries of the tape it may wait.
  std::function<bool()> gains_by_waiting;
  int patience = 3;
};

class GraphNode final : public std::enable_shared_from_this<GraphNode> {
 public:
  using Kernel = Tensor (*)(const GraphNode&);

  // A light node has operands and no kernel. A task holds its own tensors.
  GraphNode(std::any attributes, std::vector<Tensor> inputs, Shape of_result, DType type, Device on, Kernel own,
            NodeTraits of_op);
  ~GraphNode();
  GraphNode(const GraphNode&) = delete;
  GraphNode& operator=(const GraphNode&) = delete;

  // Null if it is of another kind.
  template <class T>
  const T* as() const {
    return std::any_cast<T>(&op);
  }
  bool is_light() const { return kernel_ == nullptr; }

  // A new pending tensor with this node's result. No flush hears of it.
  Tensor result() const;
  // A newly allocated one.
  Tensor compute() const;

  // Within this, kernels run as the op that made the node would have run them, and count as its work.
  struct AsItsOp {
    Scoped<WorkLabel> label;
    Scoped<ExecutionOptions> options;
    Scoped<uint64_t> stamp;
  };
  AsItsOp as_its_op(std::string_view pattern = {}) const;

  const std::any op;
  const std::vector<Tensor> operands;
  const Shape shape;
  const DType dtype;
  const Device device;
  const NodeTraits traits;
  // What held when it was made.
  const WorkLabel label = thread_context().work;
  const ExecutionOptions options = execution();
  const uint64_t stamp = thread_context().stamp;
  // No kernel has looked at all its elements for an overflow yet. One that recomputes it need not look again.
  mutable bool awaits_check = false;

 private:
  Kernel kernel_;
};

// Null for an undefined tensor, and once x has been computed.
inline std::shared_ptr<const GraphNode> node_of(const Tensor& x) {
  return x.defined() ? x.impl().storage->pending : nullptr;
}

inline bool gains_by_waiting(const Tensor& x, int64_t age) {
  const auto node = node_of(x);
  return node && age <= node->traits.patience && node->traits.gains_by_waiting && node->traits.gains_by_waiting();
}

// The node's pending result; with fusion off, a computed one. It is not on the tape.
Tensor add_node(const std::shared_ptr<const GraphNode>& node);

// Gives a pending tensor the memory of `result`, which was computed in place of its node.
void materialize_as(const Tensor& pending, const Tensor& result);

// Whether an op on x is part of a model. Other work is done at once, since threads may go on to share its result.
bool may_defer(const Tensor& x);

// Returns `result`, computed unless it is part of a model and its inputs cannot change unannounced.
Tensor settled(Tensor result, const std::vector<Tensor>& inputs);

template <class Task>
std::shared_ptr<const GraphNode> make_node(Task task, Shape shape, DType dtype, Device device, NodeTraits traits = {}) {
  const GraphNode::Kernel kernel = [](const GraphNode& node) { return std::any_cast<const Task&>(node.op).compute(); };
  return std::make_shared<GraphNode>(std::move(task), std::vector<Tensor>(), std::move(shape), dtype, device, kernel,
                                     std::move(traits));
}

// Its result has the shape, type and device of `like`.
template <class Task>
Tensor add_task(Task task, const Tensor& like, NodeTraits traits = {}) {
  return add_node(make_node(std::move(task), like.shape(), like.dtype(), like.device(), std::move(traits)));
}

// The task that is pending on x; false unless it is of that type.
template <class Task>
class TaskOf {
 public:
  explicit TaskOf(const Tensor& x) : node_(node_of(x)), task_(node_ ? node_->as<Task>() : nullptr) {}

  explicit operator bool() const { return task_ != nullptr; }
  const Task& operator*() const { return *task_; }
  const Task* operator->() const { return task_; }
  GraphNode::AsItsOp as_its_op() const { return node_->as_its_op(thread_context().work.pattern); }

 private:
  std::shared_ptr<const GraphNode> node_;
  const Task* task_;
};

}  // namespace mezzo
