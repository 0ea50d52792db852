#include "mezzo/models/conversion/inference_graph.h"

#include <algorithm>

#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/models/onnx/annotations.h"

namespace mezzo {

namespace {

constexpr int64_t kSmallConstant = 4096;

OnnxSource for_inference(OnnxSource source) {
  set_to_evaluation(source.model);
  // The graph copies constants, and leaves parameters to us.
  for (onnx::Weight& weight : *source.model.mutable_graph()->mutable_weight()) {
    if (numel_of(shape_of(weight)) > kSmallConstant) set_role(weight, WeightRole::kParameter);
  }
  return source;
}

int32_t element_made_by(const OnnxNode& node, size_t output, const std::vector<int32_t>& elements) {
  static const std::set<std::string_view> kOfBool = {"Equal",       "Greater", "GreaterOrEqual", "Less",
                                                     "LessOrEqual", "IsNaN",   "IsInf"};
  static const std::set<std::string_view> kOfPlaces = {"Shape", "Size", "ArgMax", "ArgMin"};
  const std::string& op = node.op;
  if (kOfBool.contains(op) || (op == "Dropout" && output == 1)) return onnx::boolean;
  if (kOfPlaces.contains(op) || (op == "TopK" && output == 1)) return onnx::i64;
  if (op == "LayerNormalization" && output > 0) return onnx::fp32;
  if (op == "ConstantOfShape")
    return node.attribute("value") != nullptr ? node.attribute("value")->tensor().element() : onnx::fp32;
  if (const onnx::Attribute* given = node.attribute(op == "Cast" ? "to" : "dtype"))
    return static_cast<int32_t>(given->integer());
  const size_t like = op == "CastLike" || op == "Where" ? 1 : op == "OneHot" ? 2 : op == "If" ? 1 + output : 0;
  return like < node.inputs.size() && node.inputs[like] >= 0 ? elements[node.inputs[like]] : onnx::fp32;
}

}  // namespace

DType half_type_of(int32_t element) {
  return element == onnx::fp16 ? DType::kFloat16 : element == onnx::bf16 ? DType::kBFloat16 : DType::kFloat32;
}

std::string take_name(std::set<std::string>& taken, const std::string& name) {
  std::string free = name;
  for (size_t number = taken.size(); !taken.insert(free).second; ++number) free = fmt::format("{}_{}", name, number);
  return free;
}

InferenceGraph::InferenceGraph(OnnxSource given) : source(for_inference(std::move(given))), graph(source.model) {
  const Folding folding;
  const Scoped any_size(thread_context().most_elements, int64_t{1} << 40);  // these are in the file
  load_weights();
  for (const OnnxNode& each : graph.nodes) {
    for (size_t i = 0; i < each.outputs.size(); ++i) {
      if (each.outputs[i] >= 0) graph.elements[each.outputs[i]] = element_made_by(each, i, graph.elements);
    }
  }
  fold_casts();
  for (const OnnxNode& each : graph.nodes)
    scores.push_back(each.op == "Attention" ? graph.add_value("", each.dependence, onnx::fp32) : -1);
  copy_small_constants();
  link();
}

// Those of 16 bits stay so.
void InferenceGraph::load_weights() {
  for (onnx::Weight& weight : *source.model.mutable_graph()->mutable_weight()) {
    if (const auto found = graph.weights.find(weight.name()); found != graph.weights.end())
      (graph.fixed[found->second] = stored_values_of(weight)).freeze();
    drop_values(weight);
  }
}

// PyTorch's exporter writes a number as a constant behind a cast.
void InferenceGraph::fold_casts() {
  std::erase_if(graph.nodes, [&](const OnnxNode& each) {
    const int from = each.inputs.empty() ? -1 : each.inputs[0];
    const int to = each.outputs[0];
    if (!each.op.starts_with("Cast") || from < 0 || to < 0 || !is_constant(from) || graph.elements[to] != onnx::fp32 ||
        graph.fixed[from].numel() > kSmallConstant)
      return false;
    (graph.fixed[to] = converted(graph.fixed[from].plain(), DType::kFloat32)).freeze();
    graph.dependences[to] = graph.dependences[from];
    return true;
  });
}

void InferenceGraph::copy_small_constants() {
  for (int value = 0; value < value_count(); ++value) originals.push_back(value);
  for (OnnxNode& each : graph.nodes) {
    for (int& value : each.inputs) {
      if (!is_float(value) || !is_constant(value) ||
          (graph.fixed[value].numel() > kSmallConstant && graph.fixed[value].rank() > 1))
        continue;
      originals.push_back(value);
      value = graph.add_value(graph.names[value], graph.dependences[value], graph.elements[value]);
      graph.fixed[value] = graph.fixed[originals.back()];
    }
  }
}

void InferenceGraph::link() {
  makers.assign(value_count(), -1);
  readers.resize(value_count());
  varies.resize(value_count());
  for (const int value : graph.inputs) varies[value] = true;
  std::vector<int> last_reader(value_count(), -1);
  std::set<std::string> taken;
  for (int place = 0; place < node_count(); ++place) {
    const OnnxNode& each = node(place);
    node_names.push_back(
        take_name(taken, each.written->name().empty() ? each.written->output(0) : each.written->name()));
    bool follows_batch = each.condition >= 0 || each.dependence == Dependence::kData;
    if (each.condition >= 0) last_reader[each.condition] = place;
    for (size_t i = 0; i < each.inputs.size(); ++i) {
      if (each.inputs[i] < 0) continue;
      last_reader[each.inputs[i]] = place;
      follows_batch = follows_batch || varies[each.inputs[i]];
      if (each.reads_elements_of(i)) readers[each.inputs[i]].push_back({place, i});
    }
    std::vector made = each.outputs;
    made.push_back(scores[place]);
    for (const int value : made) {
      if (value >= 0) makers[value] = place, varies[value] = follows_batch;
    }
  }
  for (const int value : graph.outputs) last_reader[value] = -1;
  last_reads.resize(node_count());
  for (int value = 0; value < value_count(); ++value) {
    if (last_reader[value] >= 0) last_reads[last_reader[value]].push_back(value);
  }
}

bool InferenceGraph::is_operand(int place, size_t input) const {
  const OnnxNode& own = node(place);
  return input < own.inputs.size() && input < traits_of(own).operands && is_float(own.inputs[input]) &&
         own.reads_elements_of(input);
}

std::vector<int> InferenceGraph::operands_of(int place) const {
  std::vector<int> operands;
  for (size_t i = 0; i < node(place).inputs.size(); ++i) {
    if (is_operand(place, i)) operands.push_back(node(place).inputs[i]);
  }
  return operands;
}

std::vector<int> InferenceGraph::results_of(int place) const {
  std::vector results = node(place).outputs;
  results.push_back(scores[place]);
  std::erase_if(results, [&](int value) { return !is_float(value); });
  return results;
}

std::string OnnxNodeName::description() const {
  return escape_controls(
      fmt::format("{:?} ({}){}", node.substr(0, 200), op, layer.empty() ? "" : " in " + layer.substr(0, 200)));
}

}  // namespace mezzo
