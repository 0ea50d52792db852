#include "mezzo/framework/autograd/tape_pass.h"

#include <algorithm>

#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {

TapePass::TapePass(const Node& root, Filter is_goal) : is_goal_(std::move(is_goal)) {
  if (!is_goal_) return;
  std::vector<const Node*> entries;
  walk_tape(root, [&](const Node& node) {
    // One that is used up stays in, to say so.
    if (node.backward || node.recompute) entries.push_back(&node);
  });
  std::ranges::sort(entries, {}, &Node::sequence);
  for (const Node* entry : entries) {
    if (std::ranges::none_of(entry->inputs, [&](const auto& input) { return input && wants(*input); }))
      idle_.insert(entry->sequence);
  }
}

bool TapePass::wants(const Node& node) const {
  return !node.frozen && (!is_goal_ || goes_through(node) || is_goal_(node));
}

Tensor checked_seed(std::string_view op, const Tensor& output, const Tensor& seed) {
  require(requires_grad(output), "{}: the tensor depends on no parameter, or was computed under NoGrad", op);
  if (!seed.defined()) {
    require(output.numel() == 1, "{}: an output of shape {} needs a seed", op, output.shape());
    return Tensor::full(output.shape(), 1, output.dtype(), output.device());
  }
  require(seed.shape() == output.shape() && seed.device() == output.device(),
          "{}: a seed of shape {} on {} does not match an output of shape {} on {}", op, seed.shape(),
          seed.device().name(), output.shape(), output.device().name());
  // A seed may have been written since the ops that it goes through ran.
  return seed.impl().storage->written_at != 0 && !requires_grad(seed) ? lazy_copy(seed) : seed;
}

void run_backward_function(const Node& node, const std::function<void(Gradients&)>& function, Gradients& gradients) {
  require(function != nullptr,
          "backward: the tape through {} was used up by an earlier backward. To give one loss to several optimizers, "
          "call backward({{first, second}}, loss)",
          node.op);
  const Scoped dated(thread_context().work.recorded_at, node.sequence);
  function(gradients);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const Tensor& result = gradients.get(i);
    if (gradients.wanted(i) && result.defined())
      require(result.shape() == node.inputs[i]->shape, "{}: backward gave shape {} for an input of shape {}", node.op,
              result.shape(), node.inputs[i]->shape);
  }
}

Gradients::Gradients(std::shared_ptr<Node> node, Tensor of_output, TapePass& pass)
    : node_(std::move(node)), of_output_(std::move(of_output)), of_inputs_(node_->inputs.size()), pass_(pass) {}

bool Gradients::wanted(size_t input) const {
  return node_->inputs.at(input) != nullptr && pass_.wants(*node_->inputs[input]);
}

bool Gradients::is_leaf(size_t input) const { return wanted(input) && node_->inputs[input]->is_leaf(); }

Tensor Gradients::earlier(size_t input) const {
  return wanted(input) && execution().fuse ? pass_.sent_to(*node_->inputs[input]) : Tensor();
}

void Gradients::set_total(size_t input, Tensor total) {
  if (earlier(input).defined()) pass_.forget(*node_->inputs[input]);
  set(input, std::move(total));
}

}  // namespace mezzo
