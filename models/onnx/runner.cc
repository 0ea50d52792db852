#include "mezzo/models/onnx/runner.h"

#include <algorithm>
#include <set>
#include <span>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/models/onnx/linear_layers.h"

namespace mezzo {

OnnxRunner::OnnxRunner(const ImportedGraph& graph, OnnxLayers& layers)
    : graph_(graph), whole_{.end = graph.nodes.size()}, linear_layers_(find_linear_layers(graph, layers)) {
  plan_calls(layers);
  plan_releases();
}

void OnnxRunner::plan_calls(OnnxLayers& layers) {
  std::vector<int64_t> made_at(graph_.fixed.size(), -1);
  std::vector open = {&whole_};
  for (size_t place = 0; place < graph_.nodes.size(); ++place) {
    const OnnxNode& node = graph_.nodes[place];
    if (node.dependence < Dependence::kWeights) continue;
    const std::vector<OnnxLayer*> chain = layers.chain_to(node.layer);
    size_t shared = 0;
    while (shared < chain.size() && shared + 1 < open.size() && open[shared + 1]->layer == chain[shared]) ++shared;
    open.resize(shared + 1);
    for (; shared < chain.size(); ++shared) open.push_back(&open.back()->inner.emplace_back(chain[shared], place));
    for (LayerCall* call : std::span(open).subspan(1)) {
      call->end = place + 1;
      call->output = *std::ranges::find_if(node.outputs, [](int value) { return value >= 0; });
      for (size_t i = 0; i < node.inputs.size() && call->input < 0; ++i) {
        const int value = node.inputs[i];
        if (value >= 0 && node.reads_elements_of(i) && graph_.dependences[value] == Dependence::kData &&
            std::cmp_less(made_at[value], call->begin))
          call->input = value;
      }
    }
    for (const int value : node.outputs) {
      if (value >= 0) made_at[value] = static_cast<int64_t>(place);
    }
  }
}

// A tensor goes as soon as a user's would: who else holds it decides what fuses.
void OnnxRunner::plan_releases() {
  std::vector<std::optional<size_t>> last_read(graph_.fixed.size());
  std::set<int> kept(graph_.outputs.begin(), graph_.outputs.end());
  for (size_t place = 0; place < graph_.nodes.size(); ++place) {
    const OnnxNode& node = graph_.nodes[place];
    std::vector read = {node.condition};
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i] >= 0 && node.dependence >= Dependence::kWeights) kept.insert(node.inputs[i]);
      if (node.reads_elements_of(i)) read.push_back(node.inputs[i]);
    }
    for (const int value : read) {
      if (value >= 0) last_read[value] = place;
    }
    if (node.condition >= 0) kept.insert(node.condition);
  }
  std::ranges::copy_if(kept, std::back_inserter(kept_),
                       [&](int value) { return graph_.dependences[value] == Dependence::kShapes; });
  for (const auto* values : std::array<const std::vector<int>*, 2>{&kept_, &graph_.outputs}) {
    for (const int value : *values) last_read[value].reset();
  }
  releases_.resize(graph_.nodes.size());
  for (int value = 0; value < std::ssize(last_read); ++value) {
    if (const std::optional<size_t> place = last_read[value]) releases_[*place].push_back(value);
  }
}

const OnnxValue& OnnxRunner::value_in(const Frame& frame, int value) const {
  return frame.values[value].exists() ? frame.values[value] : graph_.fixed[value];
}

void OnnxRunner::run_one(size_t place, const OnnxLayer& layer, Frame& frame) const {
  const OnnxNode& node = graph_.nodes[place];
  const bool is_of_shapes = node.dependence == Dependence::kShapes;
  if (is_of_shapes && frame.knows_shapes) return;
  const OnnxValue* condition = node.condition >= 0 ? &value_in(frame, node.condition) : nullptr;
  if (condition != nullptr && condition->exists())
    frame.has_read_data = frame.has_read_data || !condition->is_constant();
  if (condition == nullptr ||
      (condition->exists() && condition->numel() == 1 && (condition->integers()[0] != 0) == node.branch)) {
    NodeCall call{node,
                  {},
                  {},
                  graph_.opset,
                  is_of_shapes ? Device::cpu() : frame.device,
                  layer.is_training(),
                  layer.is_frozen()};
    for (const int value : node.inputs) {
      call.inputs.push_back(value < 0      ? OnnxValue()
                            : is_of_shapes ? value_in(frame, value)
                                           : value_in(frame, value).on(frame.device));
      call.dependences.push_back(value >= 0 ? graph_.dependences[value] : Dependence::kNothing);
    }
    OnnxValues results = run_node(call);
    if (const OnnxLayer* linear = linear_layers_[place]; linear != nullptr && linear->has_adapter()) {
      const AxisOrder order = with_last(call[0].order(), {call[0].rank() - 1});
      results[0] = {linear->adapted(call[0].dense(order), results[0].dense(order)), order};
    }
    frame.has_read_data = frame.has_read_data || call.has_read_data;
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] >= 0 && is_of_shapes) frame.budget.spend(results[i]);
      if (node.outputs[i] >= 0) frame.values[node.outputs[i]] = std::move(results[i]);
    }
  }
  for (const int value : releases_[place]) frame.values[value].release();
}

void OnnxRunner::run_nodes(const LayerCall& call, const OnnxLayer& layer, Frame& frame) const {
  size_t place = call.begin;
  for (const LayerCall& inner : call.inner) {
    while (place < inner.begin) run_one(place++, layer, frame);
    run_layer(inner, frame);
    place = inner.end;
  }
  while (place < call.end) run_one(place++, layer, frame);
}

void OnnxRunner::run_layer(const LayerCall& call, Frame& frame) const {
  const auto tensor_at = [&](int value) {
    return value >= 0 && frame.values[value].has_tensor() ? frame.values[value].compact() : Tensor();
  };
  const auto replace = [&](int value, const Tensor& tensor) {
    const Tensor own = tensor_at(value);
    if (own.defined() && &own.impl() != &tensor.impl()) frame.values[value] = frame.values[value].with(tensor);
  };
  const Tensor input = tensor_at(call.input);
  const std::function<Tensor(const Tensor&)> body = [&](const Tensor& hooked) {
    replace(call.input, hooked);
    run_nodes(call, *call.layer, frame);
    replace(call.input, input);  // for its other readers
    const Tensor output = tensor_at(call.output);
    return output.defined() ? output : Tensor::empty({0}, DType::kFloat32, frame.device);
  };
  const Scoped running(call.layer->body_, &body);
  replace(call.output, input.defined() ? (*call.layer)(input) : call.layer->call([&] { return body({}); }));
}

OnnxValues OnnxRunner::run(OnnxLayer& root, const OnnxValues& inputs) {
  constexpr size_t kMostShapes = 64;
  Frame frame{OnnxValues(graph_.fixed.size()), root.device()};
  std::string key;
  for (size_t i = 0; i < inputs.size(); ++i) {
    frame.values[graph_.inputs[i]] = inputs[i];
    key += fmt::format("{} {}", inputs[i].shape(), is_floating(inputs[i].dtype()) ? "" : name_of(inputs[i].dtype()));
  }
  if (const auto found = known_.find(key); found != known_.end()) {
    frame.knows_shapes = true;
    for (size_t i = 0; i < kept_.size(); ++i) frame.values[kept_[i]] = found->second[i];
  }
  run_nodes(whole_, root, frame);
  if (!frame.knows_shapes && !frame.has_read_data) {
    if (known_.size() >= kMostShapes) known_.clear(), outdate_captured_steps();
    for (OnnxValues& known = known_[key]; const int value : kept_) known.push_back(frame.values[value]);
  }
  OnnxValues outputs;
  for (const int value : graph_.outputs) outputs.push_back(value_in(frame, value).on(frame.device));
  return outputs;
}

}  // namespace mezzo
