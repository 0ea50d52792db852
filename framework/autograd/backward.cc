#include <algorithm>
#include <map>
#include <utility>

#include "mezzo/framework/autograd/leaf_sink.h"
#include "mezzo/framework/autograd/observer.h"
#include "mezzo/framework/autograd/pending_sum.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/runtime/side_branch.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

class BackwardPass {
 public:
  explicit BackwardPass(LeafSink* sink) : sink_(sink) {}

  void send(const std::shared_ptr<Node>& node, const Tensor& gradient) {
    if (node->is_leaf()) {
      materialize(gradient);  // or its recipe would keep activations until the end
      if (sink_ == nullptr) arrived_.push_back(node->accumulation_of(gradient));
      if (sink_ != nullptr) sink_->deliver(*node, gradient);
      return;
    }
    const Tensor term = converted(gradient, node->dtype);
    const auto [entry, first] = waiting_.try_emplace(node->sequence, node, term);
    if (first) return;
    Tensor& sum = entry->second.second;
    if (term.numel() == 0) return;
    materialize(sum);
    sum = defer_like(term, std::make_shared<PendingSum>(sum, term));
  }

  // Newest first, so that a node runs only when every use of its output has sent its share.
  void run_nodes() {
    while (!waiting_.empty()) {
      auto [node, gradient] = std::move(waiting_.extract(std::prev(waiting_.end())).mapped());
      run(*node, std::move(gradient));
    }
  }

  const std::vector<Accumulation>& arrived() const { return arrived_; }

 private:
  void run(Node& node, Tensor gradient) {
    require(node.backward != nullptr, "backward: the tape through {} was used up by an earlier backward", node.op);
    const Scoped label(thread_context().work, {node.layer, node.op, true, true});
    if (observer_ != nullptr) observer_->on_gradient(node, gradient, false);
    Gradients gradients(node, std::move(gradient));
    std::exchange(node.backward, nullptr)(gradients);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Tensor& result = gradients.get(i);
      if (sink_ != nullptr && gradients.is_leaf(i) && !result.defined()) sink_->deliver(*node.inputs[i], {});
      if (!gradients.wanted(i) || !result.defined()) continue;
      require(result.shape() == node.inputs[i]->shape, "{}: backward gave shape {} for an input of shape {}", node.op,
              result.shape(), node.inputs[i]->shape);
      if (observer_ != nullptr) observer_->on_gradient(node, result, true);
      send(node.inputs[i], result);
    }
    node.inputs.clear();
  }

  LeafSink* sink_;
  // Ops that a backward function runs are not part of the forward pass, so the observer does not see them.
  Observer* observer_ = thread_context().observer;
  Scoped<Observer*> unobserved_{thread_context().observer, nullptr};
  std::map<uint64_t, std::pair<std::shared_ptr<Node>, Tensor>> waiting_;
  std::vector<Accumulation> arrived_;
};

void run_backward(const Tensor& output, const Tensor& seed, LeafSink* sink) {
  require(requires_grad(output), "backward: the tensor depends on no parameter, or was computed under NoGrad");
  const Device device = output.device();
  if (seed.defined()) {
    require(seed.shape() == output.shape() && seed.device() == device,
            "backward: a seed of shape {} on {} does not match an output of shape {} on {}", seed.shape(),
            seed.device().name(), output.shape(), device.name());
  } else {
    require(output.numel() == 1, "backward: an output of shape {} needs a seed", output.shape());
  }

  const NoGrad no_grad;
  const Scoped label(thread_context().work, {"", "accumulate", true, true});
  if (sink != nullptr) {
    walk_tape(*output.impl().node, [&](const Node& node) {
      if (node.is_leaf() && !node.frozen) sink->expect(node);
    });
  }
  BackwardPass pass(sink);
  try {
    pass.send(output.impl().node, seed.defined() ? seed : Tensor::full(output.shape(), 1, output.dtype(), device));
    pass.run_nodes();
  } catch (...) {
    join_side_branch(device);
    throw;
  }
  join_side_branch(device);
  // All leaves at once: a launch or two, and a pass that throws changes no total.
  add_to_totals(pass.arrived());
}

}  // namespace

void add_to_totals(std::vector<Accumulation> accumulations) {
  while (!accumulations.empty()) {
    const Device device = accumulations.front().total.device();
    const auto others = std::ranges::stable_partition(
        accumulations, [&](const Accumulation& entry) { return entry.total.device() == device; });
    join_side_branch(device);
    dispatch(device, [&](auto backend) { accumulate(backend, std::span(accumulations.begin(), others.begin())); });
    accumulations.erase(accumulations.begin(), others.begin());
  }
}

void backward(const Tensor& output, const Tensor& seed) { run_backward(output, seed, nullptr); }
void backward_into(LeafSink& sink, const Tensor& output, const Tensor& seed) { run_backward(output, seed, &sink); }

}  // namespace mezzo
