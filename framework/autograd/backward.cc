#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "mezzo/framework/autograd/leaf_sink.h"
#include "mezzo/framework/autograd/observer.h"
#include "mezzo/framework/autograd/sparse_rows.h"
#include "mezzo/framework/autograd/tape_pass.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/framework/graph/waiting_sums.h"
#include "mezzo/framework/runtime/capture/revision.h"
#include "mezzo/framework/runtime/device/side_branch.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

namespace {

bool is_sent_twice(const Tensor& gradient, const Gradients& gradients, size_t inputs) {
  int count = 0;
  for (size_t i = 0; i < inputs; ++i) {
    const Tensor& other = gradients.get(i);
    if (gradients.wanted(i) && other.defined() && other.impl().storage == gradient.impl().storage) ++count;
  }
  return count > 1;
}

class BackwardPass final : public TapePass {
 public:
  BackwardPass(const Node& root, const BackwardTarget& target)
      : TapePass(root, target.takes), sink_(target.sink), scale_(target.scale) {}

  void send(const std::shared_ptr<Node>& node, const Tensor& gradient, bool has_other_readers = true) {
    if (!wants(*node)) return;
    if (node->is_leaf()) {
      for_leaves_.push_back({node, gradient});
      return;
    }
    const Tensor term = pending_cast(gradient, node->dtype);
    Tensor sum = term;
    if (const Tensor earlier = sent_to(*node); earlier.defined() && term.numel() > 0) {
      forget(*node);
      const GradientSumCall call{before_widening(earlier), before_widening(term)};
      sum = has_other_readers ? Tensor() : fused(call);
      // Only the newest term's kernel can take the sum in.
      if (!sum.defined() && !light_node_of(earlier)) materialize(earlier);
      sum = sum.defined() ? pending_cast(sum, node->dtype) : pointwise(Op::kAdd, call.earlier, call.term, node->dtype);
    }
    waiting_.try_emplace(node->sequence, node, sum);
    if (!node->is_light && node->senders <= 0) expect_read(sum);
  }

  void run_nodes() {
    while (!waiting_.empty()) {
      const std::shared_ptr<Node> node = next_node();
      Tensor gradient = sent_to(*node);
      forget(*node);
      node->recompute ? run_again(*node, gradient) : run(node, std::move(gradient));
    }
    deliver(std::numeric_limits<int>::max());
  }

  Tensor sent_to(const Node& node) const override {
    const auto found = waiting_.find(node.sequence);
    return found != waiting_.end() ? found->second.gradient : Tensor();
  }
  void forget(const Node& node) override { waiting_.erase(node.sequence); }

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
    int64_t age = 0;
  };

  // Newest first, so that a node runs only when every use of its output has sent its share. But a light one whose
  // gradient is whole goes ahead of a tuned one, which can then write both their gradients in one pass. It must be its
  // inputs' only sender, or the order of their sums would change.
  std::shared_ptr<Node> next_node() const {
    const auto has_one_sender = [&](const std::shared_ptr<Node>& input) {
      return !input || (!input->is_leaf() && input->senders == 1 && !waiting_.contains(input->sequence));
    };
    const auto newest = waiting_.rbegin();
    if (newest->second.node->is_light) return newest->second.node;
    const auto early = std::find_if(newest, waiting_.rend(), [&](const auto& entry) {
      const Node& node = *entry.second.node;
      return node.is_light && node.senders <= 0 && light_node_of(entry.second.gradient) &&
             std::ranges::all_of(node.inputs, has_one_sender);
    });
    return (early == waiting_.rend() ? newest : early)->second.node;
  }

  void run(const std::shared_ptr<Node>& entry, Tensor gradient) {
    Node& node = *entry;
    const Scoped label(thread_context().work, {node.layer, node.op, true, true, node.pattern});
    if (observer_ != nullptr) observer_->on_gradient(node, gradient, false);
    Gradients gradients(entry, std::move(gradient), *this);
    run_backward_function(node, std::exchange(node.backward, nullptr), gradients);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Tensor& result = gradients.get(i);
      if (node.inputs[i]) --node.inputs[i]->senders;
      if (sink_ != nullptr && gradients.is_leaf(i) && !result.defined()) sink_->deliver(*node.inputs[i], {});
      if (!gradients.wanted(i) || !result.defined()) continue;
      if (observer_ != nullptr) {
        materialize(result);
        join_side_branch(result.device());
        observer_->on_gradient(node, result, true);
      }
      send(node.inputs[i], result, is_sent_twice(result, gradients, node.inputs.size()));
    }
    node.inputs.clear();
    deliver(node.is_light ? 0 : 1);
    if (!node.is_light) run_waiting_passes();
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
  void deliver(int entries_passed) {
    for (Delivery& delivery : std::exchange(for_leaves_, {})) {
      delivery.age += entries_passed;
      if (gains_by_waiting(delivery.gradient, delivery.age)) {
        for_leaves_.push_back(std::move(delivery));
        continue;
      }
      if (!TaskOf<SparseRows>(delivery.gradient)) materialize(delivery.gradient);
      delivery.gradient = in_scale_of(*delivery.leaf, delivery.gradient);
      if (sink_ == nullptr) arrived_.push_back(delivery.leaf->accumulation_of(delivery.gradient));
      if (sink_ != nullptr) sink_->deliver(*delivery.leaf, delivery.gradient);
    }
  }

  Tensor in_scale_of(Node& leaf, Tensor gradient) const {
    if (!leaf.scale.defined() && !std::exchange(leaf.has_true_gradient, true) && thread_context().step == nullptr) {
      // A recorded step would not know to scale it.
      if (const auto revision = leaf.revision.lock()) revision->raise();
    }
    const auto place_of = [](const Tensor& scale) { return scale.defined() ? &scale.impl() : nullptr; };
    if (place_of(leaf.scale) == place_of(scale_) || gradient.numel() == 0) return gradient;
    join_side_branch(gradient.device());
    if (scale_.defined()) gradient = pointwise(Op::kDivide, gradient, moved(scale_, gradient.device()));
    if (leaf.scale.defined()) gradient = pointwise(Op::kMultiply, gradient, leaf.scale);
    materialize(gradient);
    return gradient;
  }

  LeafSink* sink_;
  Tensor scale_;
  // Ops that a backward function runs are not part of the forward pass, so the observer does not see them.
  Observer* observer_ = thread_context().observer;
  Scoped<Observer*> unobserved_{thread_context().observer, nullptr};
  std::map<uint64_t, Waiting> waiting_;
  std::vector<Delivery> for_leaves_;
  std::vector<Accumulation> arrived_;
};

}  // namespace

void backward_into(const BackwardTarget& target, const Tensor& output, const Tensor& seed) {
  const Tensor start = checked_seed("backward", output, seed);
  const Device device = output.device();
  const NoGrad no_grad;
  const Scoped label(thread_context().work, {"", "accumulate", true, true});
  BackwardPass pass(*output.impl().node, target);
  if (target.sink != nullptr) {
    walk_tape(*output.impl().node, [&](const Node& node) {
      if (node.is_leaf() && pass.wants(node)) target.sink->expect(node);
    });
  }
  try {
    pass.send(output.impl().node, start);
    pass.run_nodes();
  } catch (...) {
    join_side_branch(device);
    throw;
  }
  join_side_branch(device);
  // All leaves at once: a launch or two, and a pass that throws changes no total.
  add_to_totals(pass.arrived());
}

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

void backward(const Tensor& output, const Tensor& seed) { backward_into({}, output, seed); }

}  // namespace mezzo
