#pragma once

#include <unordered_map>

#include "mezzo/models/conversion/inference_graph.h"

namespace mezzo {

// Where a run rounds.
struct Rounding {
  // Nowhere.
  explicit Rounding(const InferenceGraph& net)
      : types(net.node_count(), DType::kFloat32),
        exponents(net.value_count()),
        mask_floors(net.node_count(), -INFINITY) {}
  // By the file's own types.
  static Rounding as_written(const InferenceGraph& net);

  bool is_narrow(int node) const { return node >= 0 && types[node] != DType::kFloat32; }

  std::vector<DType> types;  // of each node's operands and results
  // Each value is stored times 2 to this power.
  std::vector<int> exponents;
  // What each attention node's mask is raised to.
  std::vector<float> mask_floors;
  // The file has casts of its own, so no node rounds its operands.
  bool is_as_written = false;
};

// Each output's elements.
using ModelOutputs = std::vector<std::vector<float>>;
// The worst output's, by the L2 norm. Infinite in place of NaN.
double error_between(const ModelOutputs& actual, const ModelOutputs& exact);

// A sequence's items, or else the value itself.
OnnxValues tensors_of(const OnnxValue& value);

// Runs the nodes one by one in FP32, and rounds after each, as a runtime may.
class Simulation {
 public:
  // The values that are still to be read.
  using Frame = std::unordered_map<int, OnnxValue>;

  Simulation(const InferenceGraph& net, Rounding rounding) : net_(net), rounding_(std::move(rounding)) {}
  explicit Simulation(const InferenceGraph& net) : Simulation(net, Rounding(net)) {}

  ModelOutputs run(const OnnxValues& batch) const;
  // Infinite also if rounding has made an index or a shape wrong.
  double error_on(const OnnxValues& batch, const ModelOutputs& exact) const;

  Frame start(const OnnxValues& batch) const;
  void step(Frame& frame, int node) const;
  // Nothing if it lies in a branch that is not taken.
  std::optional<OnnxValues> inputs_of(const Frame& frame, int node) const;
  OnnxValue value_in(const Frame& frame, int value) const;
  // `alone`: the nodes before it have not rounded.
  OnnxValues compute(int node, OnnxValues inputs, bool alone = false) const;

  // These see the inputs and results that are floating-point, and each node that has run.
  std::function<void(int value, const Tensor&)> on_value;
  std::function<void(int node, const OnnxValues& inputs, const OnnxValues& outputs)> on_node;

 private:
  OnnxValue stored(int value, const OnnxValue& exact, DType type) const;
  void show(int value, const OnnxValue& computed) const;

  const InferenceGraph& net_;
  Rounding rounding_;
};

// Within its scope, ops run at once and in FP32, and no model or step hears of them.
class [[nodiscard]] SimulationScope {
 private:
  Scoped<bool> wide_{everything_in_fp32(), true};
  Scoped<ModelState*> no_model_{thread_context().model, nullptr};
  ExecutionScope at_once_{{.fuse = false}};
  OverflowScope overflows_{Device::cpu()};
};

}  // namespace mezzo
