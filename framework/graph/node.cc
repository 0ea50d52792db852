#include "mezzo/framework/graph/node.h"

#include <algorithm>
#include <set>

#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

// What a kernel would hold. A node that is read at two places of a view is computed twice.
class KernelSize {
 public:
  explicit KernelSize(const GraphNode& root) { add(root, 0); }

  int nodes = 0;
  int loads = 0;

 private:
  void add(const GraphNode& node, int index) {
    ++nodes;
    for (const Tensor& operand : node.operands) {
      const int own_index = node.as<Pointwise>() != nullptr ? index : ++indices_;
      if (!operand.defined() || !seen_.emplace(operand.impl().storage.get(), own_index).second) continue;
      const auto pending = node_of(operand);
      pending ? add(*pending, own_index) : void(++loads);
    }
  }

  std::set<std::pair<const Storage*, int>> seen_;
  int indices_ = 0;
};

// A tuned kernel waits only for the two nodes behind it, which it may take in. That bounds what stays pending.
void start_distant_kernels(const Tensor& x, int distance) {
  const auto node = node_of(x);
  if (!node && distance > 2 && any_recipe_of(x) && !any_recipe_of(x)->keeps_origin()) materialize(x);
  for (size_t i = 0; node && distance <= 2 && i < node->operands.size(); ++i) {
    if (node->operands[i].defined()) start_distant_kernels(node->operands[i], distance + 1);
  }
}

int pending_nodes(const Tensor& x) {
  const auto node = node_of(x);
  return node ? KernelSize(*node).nodes : 0;
}

}  // namespace

GraphNode::GraphNode(Kind kind, std::vector<Tensor> inputs, Shape of_result, DType type)
    : op(std::move(kind)),
      operands(std::move(inputs)),
      shape(std::move(of_result)),
      dtype(type),
      device(std::ranges::find_if(operands, &Tensor::defined)->device()),
      awaits_check(as<Pointwise>() != nullptr && as<Pointwise>()->watch) {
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
  tensor.impl().storage->deferred = shared_from_this();
  return tensor;
}

Tensor GraphNode::compute() const {
  Tensor tensor = result();
  evaluate({.stored = {tensor}});
  return tensor;
}

// Each load takes up to eight of a thread's registers.
bool GraphNode::is_too_large() const {
  const KernelSize size(*this);
  return size.nodes > 48 || size.loads > 16;
}

std::shared_ptr<const GraphNode> node_of(const Tensor& x) { return x.defined() ? recipe_of<GraphNode>(x) : nullptr; }

Tensor add_node(GraphNode::Kind op, std::vector<Tensor> operands, const Shape& shape, DType dtype) {
  for (Tensor& operand : operands) {
    if (operand.defined()) start_distant_kernels(operand = operand.detach(), 1);
  }
  const auto node = std::make_shared<GraphNode>(std::move(op), std::move(operands), shape, dtype);
  while (node->is_too_large()) {
    const Tensor& largest = *std::ranges::max_element(node->operands, {}, pending_nodes);
    if (!node_of(largest)) break;
    materialize(largest);
  }
  check_discarded();
  Tensor result = defer(shape, dtype, node->device, node);
  if (node->awaits_check) check_even_if_discarded(result);
  return result;
}

Tensor pointwise(const Pointwise& op, std::vector<Tensor> operands, const Shape& shape, DType dtype) {
  operands.resize(3);
  for (Tensor& operand : operands) {
    if (!operand.defined()) continue;
    if (!is_floating(operand.dtype())) operand = converted(operand, DType::kFloat32);
    if (operand.numel() < numel_of(shape)) materialize(operand);  // or each repeat would compute it
  }
  return add_node(op, std::move(operands), shape, dtype);
}

Tensor pointwise(Op op, const Tensor& a, const Tensor& b, DType dtype) {
  return pointwise({{op}}, {a, b}, a.shape(), dtype);
}

Tensor pending_cast(const Tensor& x, DType dtype, const std::optional<MapWatch>& watch) {
  if (x.dtype() == dtype || x.numel() == 0 || !is_floating(x.dtype())) return converted(x, dtype);
  return pointwise({{Op::kScale, MapResult::kValue, 1}, watch, true}, {x}, x.shape(), dtype);
}

Tensor dropped(const Tensor& x, const Tensor& key, DropRule rule) {
  return pointwise({.rule = {Op::kMultiply}, .key = key, .drop = rule}, {x}, x.shape(), x.dtype());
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

void expect_reuse(const Tensor& x) {
  if (node_of(x)) x.impl().storage->is_reused = true;
}

std::optional<std::pair<Tensor, Tensor>> terms_of(const Tensor& x) {
  const auto node = node_of(x);
  const Pointwise* op = node ? node->as<Pointwise>() : nullptr;
  if (op == nullptr || op->rule != MapRule{Op::kAdd} || op->watch) return std::nullopt;
  const auto fits = [&](const Tensor& term) { return term.defined() && term.shape() == x.shape(); };
  if (!fits(node->operands[0]) || !fits(node->operands[1])) return std::nullopt;
  return std::pair(node->operands[0], node->operands[1]);
}

Tensor before_widening(const Tensor& x) {
  const auto node = node_of(x);
  const Pointwise* op = node ? node->as<Pointwise>() : nullptr;
  return op != nullptr && op->is_cast && x.dtype() == DType::kFloat32 ? node->operands[0].view(x.shape()) : x;
}

}  // namespace mezzo
