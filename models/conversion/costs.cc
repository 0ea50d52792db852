#include "mezzo/models/conversion/costs.h"

#include <ranges>

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/models/conversion/ranges.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/reduce/reduce.h"

namespace mezzo {

namespace {

class CostMeter {
 public:
  CostMeter(const InferenceGraph& net, const Rounding& rounding)
      : costs(net.node_count()),
        net_(net),
        rounding_(rounding),
        exact_(net),
        narrow_(net, rounding),
        is_wanted_(net.value_count()) {
    for (int node = 0; node < net.node_count(); ++node) {
      const bool follows_rounding =
          rounding.is_narrow(node) ||
          std::ranges::any_of(net.operands_of(node), [&](int value) { return is_wanted_[value]; });
      for (const int value : net.results_of(node)) is_wanted_[value] = follows_rounding;
    }
  }

  void measure(const OnnxValues& batch) {
    Simulation::Frame frame = exact_.start(batch);
    for (int node = 0; node < net_.node_count(); ++node) exact_.step(frame, node);
    for (const int value : net_.graph.outputs) {
      if (is_wanted_[value]) seed(value, exact_.value_in(frame, value));
    }
    frame = exact_.start(batch);
    if (net_.node_count() > 0) walk_back(frame, 0, net_.node_count());
  }

  std::vector<NodeCost> costs;

 private:
  // Random signs, over the output's norm.
  void seed(int value, const OnnxValue& output) {
    Magnitudes all;
    for (const OnnxValue& item : tensors_of(output)) all.include(item.dense());
    const auto size = static_cast<float>(all.squares > 0 ? 1 / std::sqrt(all.squares) : 0);
    OnnxValues& gradients = gradients_[value] = {};
    for (const OnnxValue& item : tensors_of(output)) {
      std::vector<float> signs(item.numel());
      for (size_t i = 0; i < signs.size(); ++i) signs[i] = random_bits(value, i) % 2 == 0 ? size : -size;
      gradients.emplace_back(Tensor::from_values(signs, item.shape()));
    }
  }

  // It runs each part again from its start, so that only a few frames are held at a time.
  void walk_back(const Simulation::Frame& first, int begin, int end) {
    constexpr int kParts = 4;
    if (end - begin == 1) return visit(first, begin);
    const int length = (end - begin + kParts - 1) / kParts;
    std::vector frames = {first};
    for (int start = begin; start + length < end; start += length) {
      Simulation::Frame frame = frames.back();
      for (int node = start; node < start + length; ++node) exact_.step(frame, node);
      frames.push_back(std::move(frame));
    }
    for (; !frames.empty(); frames.pop_back()) {
      const int start = begin + static_cast<int>(frames.size() - 1) * length;
      walk_back(frames.back(), start, std::min(start + length, end));
    }
  }

  void visit(const Simulation::Frame& frame, int node) {
    const OnnxNode& own = net_.node(node);
    const auto is_wanted = [&](int value) { return value >= 0 && is_wanted_[value]; };
    const std::optional<OnnxValues> inputs = exact_.inputs_of(frame, node);
    if (!inputs || std::ranges::none_of(own.outputs, is_wanted)) return;
    OnnxValues leaves = *inputs;
    std::vector<size_t> followed;
    for (size_t i = 0; i < leaves.size(); ++i) {
      if (!is_wanted(own.inputs[i]) || !own.reads_elements_of(i) || !leaves[i].exists()) continue;
      OnnxValues items = tensors_of(leaves[i]);
      for (OnnxValue& item : items) item = {require_grad(item.dense().detach()), item.order()};
      leaves[i] = leaves[i].is_sequence() ? OnnxValue::sequence(items) : items[0];
      followed.push_back(i);
    }
    const OnnxValues outputs = exact_.compute(node, leaves);
    if (rounding_.is_narrow(node)) costs[node] = cost_of(own, narrow_.compute(node, *inputs, true), outputs);
    const Tensor projection = projection_of(own, outputs);
    if (!requires_grad(projection)) return;
    backward(projection);
    for (const size_t i : followed) add_gradients(own.inputs[i], tensors_of(leaves[i]));
  }

  // It uses the outputs' gradients up.
  Tensor projection_of(const OnnxNode& node, const OnnxValues& outputs) {
    Tensor total = Tensor::zeros({});
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const auto gradients = gradients_.extract(node.outputs[i]);
      if (!gradients) continue;
      for (size_t k = 0; const OnnxValue& item : tensors_of(outputs[i]))
        total = total + sum(item.dense() * gradients.mapped()[k++].dense(item.order()));
    }
    return total;
  }

  void add_gradients(int value, const OnnxValues& leaves) {
    OnnxValues& totals = gradients_[value];
    totals.resize(leaves.size());
    for (size_t k = 0; k < leaves.size(); ++k) {
      const Tensor given = grad(leaves[k].compact());
      // A mask's -inf makes NaN of a gradient that is 0.
      const Tensor own = where(abs(given) < INFINITY, given, 0);
      totals[k] = {totals[k].exists() ? own + totals[k].dense(leaves[k].order()) : own, leaves[k].order()};
    }
  }

  NodeCost cost_of(const OnnxNode& node, const OnnxValues& actual, const OnnxValues& exact) const {
    const NoGrad no_grad;
    double size = 0;
    double error = 0;
    // Roundings are unrelated and add up as squares. A flush moves many elements one way.
    double apart = 0;
    double together = 0;
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!net_.is_float(node.outputs[i]) || exact[i].is_sequence()) continue;
      const auto gradient = gradients_.find(node.outputs[i]);
      const std::vector<float> truth = exact[i].dense().values();
      const std::vector<float> own = actual[i].dense(exact[i].order()).values();
      const std::vector<float> weights = gradient != gradients_.end()
                                             ? gradient->second[0].dense(exact[i].order()).values()
                                             : std::vector<float>(truth.size());
      for (size_t k = 0; k < truth.size(); ++k) {
        if (!std::isfinite(truth[k]) || (own[k] == -INFINITY && weights[k] == 0)) continue;  // a mask
        const double off = static_cast<double>(own[k]) - truth[k];
        size += static_cast<double>(truth[k]) * truth[k];
        error += off * off;
        apart += off * off * weights[k] * weights[k];
        together += off * weights[k];
      }
    }
    if (!std::isfinite(error)) return {INFINITY, INFINITY};
    return {error == 0 ? 0 : std::sqrt(error / size), std::max(std::sqrt(apart), std::abs(together))};
  }

  const InferenceGraph& net_;
  const Rounding& rounding_;
  Simulation exact_;
  Simulation narrow_;
  std::vector<bool> is_wanted_;  // whether a value's gradient is
  std::unordered_map<int, OnnxValues> gradients_;
};

}  // namespace

std::vector<NodeCost> costs_of(const InferenceGraph& net, const Rounding& rounding, const OnnxValues& batch) {
  const Scoped recording(thread_context().recording, true);
  CostMeter meter(net, rounding);
  meter.measure(batch);
  return meter.costs;
}

}  // namespace mezzo
