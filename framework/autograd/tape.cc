#include <algorithm>
#include <atomic>
#include <unordered_set>
#include <utility>

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/autograd/observer.h"
#include "mezzo/framework/autograd/origin.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/autograd/sparse_rows.h"
#include "mezzo/framework/graph/light_ops.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

Provenance provenance_of(OverflowCheck check_kind, const std::vector<Tensor>& inputs) {
  Context& context = thread_context();
  Provenance result{.ranges = {{{context.stamp, context.stamp}}},
                    .step_start = context.stamp_of_last_step,
                    .unchecked = check_kind == OverflowCheck::kSpreads || check_kind == OverflowCheck::kMakes};
  for (const Tensor& input : inputs) {
    if (!input.defined()) continue;
    if (check_kind == OverflowCheck::kBlind || check_kind == OverflowCheck::kMakes) check_if_unchecked(input);
    const Provenance& given = input.impl().provenance;
    // Data that was prepared before an earlier step is no part of this one. A state that is carried from step to step
    // brings the overflows of the step that made it, and no older ones.
    const uint64_t oldest = !given.learned                         ? result.step_start
                            : given.step_start < result.step_start ? given.step_start
                                                                   : 0;
    for (const StampRange& ops : given.ranges) {
      if (ops.last > oldest) result.include(ops);
    }
    result.learned = result.learned || is_learned(input);
    result.unchecked = result.unchecked || (check_kind == OverflowCheck::kCarries && given.unchecked);
  }
  if (!context.work.settled) ++context.stamp;
  return result;
}

void note_origin(std::string_view op, const Tensor& output, std::vector<Tensor> inputs) {
  Storage& storage = *output.impl().storage;
  const auto is_same = [&](const Tensor& input) { return input.defined() && input.impl().storage.get() == &storage; };
  if (!storage.pending || storage.pending->traits.laziness < Laziness::kOnTape || storage.origin ||
      std::ranges::any_of(inputs, is_same))
    return;
  for (Tensor& input : inputs) {
    if (input.defined() && requires_grad(input) && !is_recording(input)) input = input.detach();
  }
  output.impl().origin = storage.origin = std::make_shared<Origin>(std::string(op), std::move(inputs), output.shape());
}

// An op that asks for no types hands on those of its input.
Site* site_of(std::string_view op, const std::vector<Tensor>& inputs) {
  const Context& context = thread_context();
  if (context.work.settled || context.op_of_site == op || op == "cast" || op == "pad") return context.site;
  return !inputs.empty() && requires_grad(inputs[0]) ? inputs[0].impl().node->site : nullptr;
}

}  // namespace

Node::Node(const Tensor& output, std::string_view op_name)
    : sequence(Allocation::next_serial()),
      op(op_name),
      layer(current_layer()),
      pattern(thread_context().work.pattern),
      shape(output.shape()),
      dtype(output.dtype()) {}

// Unlinks the tape in a loop, because a long one would overflow the stack if each node destroyed the next.
Node::~Node() {
  backward = nullptr;
  recompute = nullptr;
  std::vector<std::shared_ptr<Node>> orphans = std::move(inputs);
  while (!orphans.empty()) {
    const std::shared_ptr<Node> node = std::move(orphans.back());
    orphans.pop_back();
    if (node.use_count() != 1) continue;
    node->backward = nullptr;
    node->recompute = nullptr;
    std::ranges::move(node->inputs, std::back_inserter(orphans));
    node->inputs.clear();
  }
}

void walk_tape(const Node& root, const std::function<void(const Node&)>& work) {
  std::unordered_set<const Node*> seen;
  for (std::vector<const Node*> ahead = {&root}; !ahead.empty();) {
    const Node* node = ahead.back();
    ahead.pop_back();
    if (!node->is_leaf() && !seen.insert(node).second) continue;
    work(*node);
    for (const auto& input : node->inputs) {
      if (input) ahead.push_back(input.get());
    }
  }
}

std::shared_ptr<const Origin> origin_of(const Tensor& x) {
  const std::shared_ptr<Node>& entry = x.impl().node;
  return entry && entry->is_leaf() ? nullptr : x.impl().origin.lock();
}

uint64_t end_of_tape() { return Allocation::next_serial(); }

Tensor record_recomputed(const Tensor& output, uint64_t start, std::function<Tensor()> again) {
  const auto is_inside = [&](const Node& node) { return !node.is_leaf() && node.sequence >= start; };
  if (!requires_grad(output) || !is_inside(*output.impl().node)) return output;
  auto entry = std::make_shared<Node>(output, "recompute");
  entry->recompute = std::move(again);
  std::unordered_set<const Node*> seen;
  for (std::vector<const Node*> ahead = {output.impl().node.get()}; !ahead.empty();) {
    const Node* node = ahead.back();
    ahead.pop_back();
    for (const auto& input : node->inputs) {
      if (input && !is_inside(*input)) entry->inputs.push_back(input);
      if (input && is_inside(*input) && seen.insert(input.get()).second) ahead.push_back(input.get());
    }
  }
  Tensor result = output.detach();
  result.impl().node = std::move(entry);
  return result;
}

NoGrad::NoGrad() : scoped_(thread_context().recording, false) {}

std::string& current_layer() { return thread_context().work.layer; }

Tensor require_grad(Tensor tensor) {
  require(is_floating(tensor.dtype()), "require_grad: a tensor of {} has no gradient", name_of(tensor.dtype()));
  auto leaf = std::make_shared<Node>(tensor, "leaf");
  leaf->total = lazy_zeros(tensor.shape(), tensor.device());
  tensor.impl().node = std::move(leaf);
  return tensor;
}

bool requires_grad(const Tensor& tensor) {
  return tensor.defined() && tensor.impl().node != nullptr && !tensor.impl().node->frozen;
}

bool is_recording(const Tensor& input) { return thread_context().recording && requires_grad(input); }

Tensor grad(const Tensor& leaf) {
  require(leaf.impl().node != nullptr && leaf.impl().node->is_leaf(),
          "grad: only parameters and tensors given to require_grad keep their gradient");
  return leaf.impl().node->total;
}

Tensor record(std::string_view op, Tensor output, const std::vector<Tensor>& inputs,
              std::function<void(Gradients&)> backward) {
  return record(op, OverflowCheck::kBlind, std::move(output), inputs, std::move(backward));
}

Tensor record(std::string_view op, OverflowCheck check_kind, Tensor output, const std::vector<Tensor>& inputs,
              std::function<void(Gradients&)> backward) {
  if (std::ranges::any_of(inputs, is_shared)) materialize(output);

  // A new handle, so that an op which returns its input, or a tensor that its closure holds, makes no cycle.
  output = output.detach();
  output.impl().provenance = provenance_of(check_kind, inputs);
  output.impl().provenance.is_softmax = op == "softmax" || (op == "cast" && inputs[0].impl().provenance.is_softmax);
  if (Observer* observer = thread_context().observer) observer->on_forward(op, inputs, output);
  if (GraphReader* reader = thread_context().graph_reader) reader->on_node({op, inputs, {}, {output}, true});
  if (op != "cast" && op != "pad" && op != "expand" && op != "reshape") thread_context().casts_for_op = false;
  note_origin(op, output, inputs);
  if (std::ranges::none_of(inputs, is_recording)) return output;

  auto node = std::make_shared<Node>(output, op);
  for (const Tensor& input : inputs) {
    const auto& entry = node->inputs.emplace_back(requires_grad(input) ? input.impl().node : nullptr);
    if (!entry || entry->is_leaf() || input.impl().storage->written_at < entry->sequence) continue;
    fail(
        "{}: the result of {} was changed in place, so its gradient would be wrong. Build it with where() or "
        "concatenate(), or detach() it",
        op, entry->op);
  }
  for (const auto& input : node->inputs) {
    if (input) ++input->senders;
  }
  node->is_light = light_node_of(output) != nullptr;
  node->backward = std::move(backward);
  node->site = site_of(op, inputs);
  node->model = thread_context().model;
  output.impl().node = std::move(node);
  return output;
}

Tensor record_constant(std::string_view op, const Shape& shape, DType dtype, const std::vector<Tensor>& inputs,
                       float value) {
  return record(op, Tensor::full(shape, value, dtype, inputs.front().device()), inputs, [inputs](Gradients& gradients) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (gradients.wanted(i))
        gradients.set(i, Tensor::zeros(inputs[i].shape(), inputs[i].dtype(), inputs[i].device()));
    }
  });
}

Accumulation Node::accumulation_of(const Tensor& gradient) const {
  const TaskOf<SparseRows> sparse(gradient);
  return {total, sparse ? sparse->rows : gradient, reached.defined() ? reached.data<float>() + slot : nullptr,
          sparse ? sparse->places : Tensor()};
}

}  // namespace mezzo
