#include <algorithm>
#include <map>
#include <utility>

#include "mezzo/framework/autograd/leaf_sink.h"
#include "mezzo/framework/autograd/observer.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/runtime/device/side_branch.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

class BackwardPass {
 public:
  explicit BackwardPass(LeafSink* sink) : sink_(sink) {}

  void send(const std::shared_ptr<Node>& node, const Tensor& gradient) {
    if (node->is_leaf()) {
      for_leaves_.push_back({node, gradient});
      return;
    }
    const Tensor term = pending_cast(gradient, node->dtype);
    Tensor sum = term;
    if (const Tensor earlier = sent_to(*node); earlier.defined() && term.numel() > 0) {
      forget(*node);
      // Only the newest term's kernel can take the sum in.
      if (!light_node_of(earlier)) materialize(earlier);
      sum = pointwise(Op::kAdd, before_widening(earlier), before_widening(term), node->dtype);
    }
    waiting_.try_emplace(node->sequence, node, sum);
    if (!node->is_light && node->senders <= 0) expect_read(sum);
  }

  // Newest first, so that a node runs only when every use of its output has sent its share.
  void run_nodes() {
    while (!waiting_.empty()) {
      const std::shared_ptr<Node> node = waiting_.rbegin()->second.node;
      Tensor gradient = sent_to(*node);
      forget(*node);
      node->recompute ? run_again(*node, gradient) : run(*node, std::move(gradient));
    }
    deliver(0);
  }

  Tensor sent_to(const Node& node) const {
    const auto found = waiting_.find(node.sequence);
    return found != waiting_.end() ? found->second.gradient : Tensor();
  }
  void forget(const Node& node) { waiting_.erase(node.sequence); }

  const std::vector<Accumulation>& arrived() const { return arrived_; }

 private:
  // The graph counts it as a reader of its gradient.
  struct Waiting {
    Waiting(std::shared_ptr<Node> receiver, Tensor sent) : node(std::move(receiver)), gradient(std::move(sent)) {
      ++gradient.impl().storage->readers;
    }
    ~Waiting() { --gradient.impl().storage->readers; }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;

    std::shared_ptr<Node> node;
    Tensor gradient;
  };

  struct Delivery {
    std::shared_ptr<Node> leaf;
    Tensor gradient;
    int age = 0;
  };

  void run(Node& node, Tensor gradient) {
    // A recomputed activation's op lies right behind its reader, or behind a cast and a reshape.
    constexpr int kPatience = 3;
    require(node.backward != nullptr, "backward: the tape through {} was used up by an earlier backward", node.op);
    const Scoped label(thread_context().work, {node.layer, node.op, true, true, node.pattern});
    if (observer_ != nullptr) observer_->on_gradient(node, gradient, false);
    Gradients gradients(node, std::move(gradient));
    gradients.pass_ = this;
    std::exchange(node.backward, nullptr)(gradients);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Tensor& result = gradients.get(i);
      if (node.inputs[i]) --node.inputs[i]->senders;
      if (sink_ != nullptr && gradients.is_leaf(i) && !result.defined()) sink_->deliver(*node.inputs[i], {});
      if (!gradients.wanted(i) || !result.defined()) continue;
      require(result.shape() == node.inputs[i]->shape, "{}: backward gave shape {} for an input of shape {}", node.op,
              result.shape(), node.inputs[i]->shape);
      if (observer_ != nullptr) observer_->on_gradient(node, result, true);
      send(node.inputs[i], result);
    }
    node.inputs.clear();
    deliver(kPatience);
  }

  // The new entries are the newest, so they run next.
  void run_again(Node& node, const Tensor& gradient) {
    const Tensor output = std::exchange(node.recompute, nullptr)();
    require(requires_grad(output) && output.shape() == node.shape, "recompute: {} did other work when it ran again",
            node.layer);
    send(output.impl().node, gradient);
    node.inputs.clear();
  }

  // A pending gradient keeps activations, so it waits only where that gains, and only for so many entries.
  void deliver(int patience) {
    for (Delivery& delivery : std::exchange(for_leaves_, {})) {
      if (gains_by_waiting(delivery.gradient) && delivery.age++ < patience) {
        for_leaves_.push_back(std::move(delivery));
        continue;
      }
      materialize(delivery.gradient);
      if (sink_ == nullptr) arrived_.push_back(delivery.leaf->accumulation_of(delivery.gradient));
      if (sink_ != nullptr) sink_->deliver(*delivery.leaf, delivery.gradient);
    }
  }

  LeafSink* sink_;
  // Ops that a backward function runs are not part of the forward pass, so the observer does not see them.
  Observer* observer_ = thread_context().observer;
  Scoped<Observer*> unobserved_{thread_context().observer, nullptr};
  std::map<uint64_t, Waiting> waiting_;
  std::vector<Delivery> for_leaves_;
  std::vector<Accumulation> arrived_;
};

Tensor Gradients::earlier(size_t input) const {
  return pass_ != nullptr && wanted(input) && execution().fuse ? pass_->sent_to(*node_.inputs[input]) : Tensor();
}

void Gradients::set_total(size_t input, Tensor total) {
  if (earlier(input).defined()) pass_->forget(*node_.inputs[input]);
  set(input, std::move(total));
}

namespace {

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
