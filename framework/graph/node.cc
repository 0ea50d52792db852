#include "mezzo/framework/graph/node.h"

#include <algorithm>
#include "mezzo/framework/graph/evaluate.h"

namespace mezzo {
namespace {

void adopt(Storage& storage, const Tensor& result) {
  materialize(result);
  storage.allocation = result.impl().storage->allocation;
  storage.offset = result.impl().storage->offset + result.impl().byte_offset;
  storage.pending = nullptr;
  storage.origin = nullptr;
}

}  // namespace

void Storage::finish() {
  if (!pending) return;
  const std::shared_ptr<const GraphNode> node = pending;
  const auto label = node->as_its_op();
  adopt(*this, node->compute());
}

void Storage::finish_for_another_shape() {
  if (pending && pending->traits.laziness < Laziness::kAnyShape) finish();
}

GraphNode::GraphNode(std::any attributes, std::vector<Tensor> inputs, Shape of_result, DType type, Device on,
                     Kernel own, NodeTraits of_op)
    : op(std::move(attributes)),
      operands(std::move(inputs)),
      shape(std::move(of_result)),
      dtype(type),
      device(on),
      traits(std::move(of_op)),
      kernel_(own) {
  for (const Tensor& operand : operands) {
    if (operand.defined()) ++operand.impl().storage->readers;
  }
}

GraphNode::~GraphNode() {
  for (const Tensor& operand : operands) {
    if (operand.defined()) --operand.impl().storage->readers;
  }
}

Tensor GraphNode::result() const {
  Tensor tensor = make_unfilled(shape, dtype, device);
  tensor.impl().storage->pending = shared_from_this();
  return tensor;
}

Tensor GraphNode::compute() const {
  if (!is_light()) return kernel_(*this);
  Tensor tensor = result();
  evaluate({.stored = {tensor}});
  return tensor;
}

GraphNode::AsItsOp GraphNode::as_its_op(std::string_view pattern) const {
  Context& context = thread_context();
  WorkLabel own = label;
  if (!pattern.empty()) own.pattern = pattern;
  return {{context.work, std::move(own)}, {context.execution, options}, {context.stamp, stamp}};
}

Tensor add_node(const std::shared_ptr<const GraphNode>& node) {
  if (!execution().fuse) return node->compute();
  Tensor tensor = node->result();
  note_pending_work(tensor.impl().storage);
  return tensor;
}

void materialize_as(const Tensor& pending, const Tensor& result) { adopt(*pending.impl().storage, result); }

bool may_defer(const Tensor& x) {
  const Context& context = thread_context();
  return context.execution.fuse && !context.in_kernel && !is_shared(x) &&
         (context.model != nullptr || context.work.backward || x.impl().provenance.learned || x.impl().node != nullptr);
}

Tensor settled(Tensor result, const std::vector<Tensor>& inputs) {
  const auto is_part_of_model = [](const Tensor& x) { return x.defined() && may_defer(x); };
  // Kernels update a model's buffers and gradients, and no pending work hears of it.
  const auto may_change = [](const Tensor& x) {
    if (!x.defined()) return false;
    const TensorImpl& impl = x.impl();
    return is_shared(x) || (!impl.storage->keeper.expired() && !impl.provenance.learned && !impl.node);
  };
  if (std::ranges::none_of(inputs, is_part_of_model) || std::ranges::any_of(inputs, may_change)) materialize(result);
  return result;
}

}  // namespace mezzo
