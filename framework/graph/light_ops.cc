#include "mezzo/framework/graph/light_ops.h"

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
      const auto pending = light_node_of(operand);
      pending ? add(*pending, own_index) : void(++loads);
    }
  }

  std::set<std::pair<const Storage*, int>> seen_;
  int indices_ = 0;
};

// A tuned kernel waits only for the two nodes behind it, which it may take in. That bounds what stays pending.
void start_distant_kernels(const Tensor& x, int distance) {
  const auto node = light_node_of(x);
  if (!node && distance > 2 && node_of(x) && node_of(x)->traits.laziness < Laziness::kAnyOps) materialize(x);
  for (size_t i = 0; node && distance <= 2 && i < node->operands.size(); ++i) {
    if (node->operands[i].defined()) start_distant_kernels(node->operands[i], distance + 1);
  }
}

int pending_nodes(const Tensor& x) {
  const auto node = light_node_of(x);
  return node ? KernelSize(*node).nodes : 0;
}

}  // namespace

std::shared_ptr<const GraphNode> light_node_of(const Tensor& x) {
  std::shared_ptr<const GraphNode> node = node_of(x);
  return node && node->is_light() ? node : nullptr;
}

bool is_too_large(const GraphNode& node) {
  const KernelSize size(node);
  return size.nodes > kMostNodes || size.loads > kMostLoads;
}

Tensor add_light_node(std::any op, std::vector<Tensor> operands, const Shape& shape, DType dtype) {
  for (Tensor& operand : operands) {
    if (!operand.defined()) continue;
    require_unchanged(operand);
    start_distant_kernels(operand = operand.detach(), 1);
  }
  const Device device = std::ranges::find_if(operands, &Tensor::defined)->device();
  const auto node = std::make_shared<GraphNode>(std::move(op), std::move(operands), shape, dtype, device, nullptr,
                                                NodeTraits{Laziness::kAnyShape});
  node->awaits_check = node->as<Pointwise>() != nullptr && node->as<Pointwise>()->watch;
  while (is_too_large(*node)) {
    const Tensor& largest = *std::ranges::max_element(node->operands, {}, pending_nodes);
    if (!light_node_of(largest)) break;
    materialize(largest);
  }
  check_discarded();
  Tensor result = add_node(node);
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
  return add_light_node(op, std::move(operands), shape, dtype);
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

void expect_reuse(const Tensor& x) {
  if (light_node_of(x)) x.impl().storage->is_reused = true;
}

void note_checked(const Tensor& y) {
  const auto node = light_node_of(y);
  if (!node) return;
  node->awaits_check = false;
  for (const Tensor& operand : node->operands) note_checked(operand);
}

std::optional<std::pair<Tensor, Tensor>> terms_of(const Tensor& x) {
  const auto node = light_node_of(x);
  const Pointwise* op = node ? node->as<Pointwise>() : nullptr;
  if (op == nullptr || op->rule != MapRule{Op::kAdd} || op->watch) return std::nullopt;
  const auto fits = [&](const Tensor& term) { return term.defined() && term.shape() == x.shape(); };
  if (!fits(node->operands[0]) || !fits(node->operands[1])) return std::nullopt;
  return std::pair(node->operands[0], node->operands[1]);
}

Tensor before_widening(const Tensor& x) {
  const auto node = light_node_of(x);
  const Pointwise* op = node ? node->as<Pointwise>() : nullptr;
  return op != nullptr && op->is_cast && x.dtype() == DType::kFloat32 ? node->operands[0].alias(x.shape()) : x;
}

}  // namespace mezzo
