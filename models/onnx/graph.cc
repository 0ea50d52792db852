#include "mezzo/models/onnx/graph.h"

#include <algorithm>
#include <ranges>
#include <span>
#include <unordered_map>

#include "mezzo/models/onnx/annotations.h"

namespace mezzo {

namespace {

constexpr int64_t kOldestOpset = 7;
constexpr int64_t kNewestOpset = 25;

bool is_standard(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

Tensor constant_in(const onnx::Node& node) {
  require(node.attribute_size() == 1, "the constant {:?} needs one value", node.output(0));
  const onnx::Attribute& given = node.attribute(0);
  if (given.name() == "value") return values_of(given.tensor());
  if (given.name() == "value_float") return Tensor::full({}, given.real());
  if (given.name() == "value_int") return Tensor::from_integers({given.integer()}, {});
  if (given.name() == "value_floats")
    return Tensor::from_values({given.reals().begin(), given.reals().end()}, {given.reals_size()});
  require(given.name() == "value_ints", "the constant {:?} has a {:?}, which Mezzo lacks", node.output(0),
          given.name());
  return Tensor::from_integers({given.integers().begin(), given.integers().end()}, {given.integers_size()});
}

class Flattener {
 public:
  explicit Flattener(ImportedGraph& graph) : graph_(graph) {}

  // Returns its outputs.
  std::vector<int> add_graph(const onnx::Graph& graph, int condition = -1, bool branch = false) {
    scopes_.emplace_back();
    for (const onnx::Weight& weight : graph.weight()) {
      const WeightRole role = condition < 0 ? role_of(weight) : WeightRole::kConstant;
      if (role == WeightRole::kParameter || role == WeightRole::kStatistic) {
        graph_.weights[weight.name()] = define(weight.name(), Dependence::kWeights, weight.element());
      } else if (dtype_of(weight.element())) {
        add_constant(weight.name(), values_of(weight), weight.element());
      } else {
        unreadable[define(weight.name(), Dependence::kData)] = weight.element();
      }
    }
    for (const onnx::Port& port : graph.input()) {
      if (scopes_.back().contains(port.name())) continue;
      require(condition < 0 && dtype_of(port.type().tensor().element()),
              "its input {:?} is no tensor of a type that Mezzo has", port.name());
      graph_.inputs.push_back(define(port.name(), Dependence::kData, port.type().tensor().element()));
      graph_.input_ports.push_back(&port);
    }
    for (const onnx::Node& node : graph.node())
      add_node({node.op(), {}, {}, &node, property_of(node.property(), kLayerKey), {}, condition, branch});
    std::vector<int> outputs;
    for (const onnx::Port& port : graph.output()) {
      require(find(port.name()) >= 0, "no node makes its output {:?}", port.name());
      outputs.push_back(find(port.name()));
    }
    scopes_.pop_back();
    return outputs;
  }

  std::map<int, int32_t> unreadable;  // weights, and their types

 private:
  int define(const std::string& name, Dependence dependence, int32_t element = 0) {
    const int value = graph_.add_value(name, dependence, element);
    require(scopes_.back().emplace(name, value).second, "it makes the value {:?} twice", name);
    return value;
  }

  int find(const std::string& name) const {
    for (const auto& scope : std::views::reverse(scopes_)) {
      if (const auto found = scope.find(name); found != scope.end()) return found->second;
    }
    return -1;
  }

  void add_constant(const std::string& name, const Tensor& values, int32_t element) {
    const int value = define(name, Dependence::kNothing, element != 0 ? element : element_of(values.dtype()));
    (graph_.fixed[value] = values).freeze();
  }

  void add_branches(OnnxNode& node) {
    require(node.inputs.size() == 1 && node.inputs[0] >= 0, "the If {} needs one condition", node.description());
    for (const bool branch : {true, false}) {
      const onnx::Attribute* given = node.attribute(branch ? "then_branch" : "else_branch");
      require(given != nullptr && given->graph().output_size() == node.written->output_size(),
              "the branches of {} do not give its outputs", node.description());
      // The condition of an inner one must not exist unless this one runs.
      OnnxNode copy = node;
      copy.op = "Identity";
      copy.inputs.resize(1);
      copy.outputs = {graph_.add_value("", copy.dependence = dependence_of(copy))};
      graph_.nodes.push_back(copy);
      std::ranges::copy(add_graph(given->graph(), copy.outputs[0], branch), std::back_inserter(node.inputs));
    }
  }

  Dependence dependence_of(const OnnxNode& node) const {
    if (node.op.starts_with("Random") || !onnx_ops().contains(node.op)) return Dependence::kData;
    Dependence most =
        node.condition >= 0 ? std::max(graph_.dependences[node.condition], Dependence::kShapes) : Dependence::kNothing;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i] >= 0)
        most = std::max(most, std::min(graph_.dependences[node.inputs[i]],
                                       node.reads_elements_of(i) ? Dependence::kData : Dependence::kShapes));
    }
    return most;
  }

  void add_node(OnnxNode node) {
    const onnx::Node& written = *node.written;
    if (!is_standard(written.domain()) || node.op.starts_with('.')) node.op = written.domain() + "::" + node.op;
    require(written.output_size() > 0, "the node {} has no output", node.description());
    for (const std::string& name : written.input()) {
      require(name.empty() || find(name) >= 0,
              "the node {} reads {:?}, which nothing before it makes: the graph has a cycle, or is out of order",
              node.description(), name);
      node.inputs.push_back(name.empty() ? -1 : find(name));
    }
    if (node.op == "Constant") {
      const Tensor values = constant_in(written);
      return add_constant(written.output(0), values, written.attribute(0).tensor().element());
    }
    if (node.op == "Identity" && source_of(written) == "detach") node.op = ".Detach";
    if (node.op == "Identity" && node.inputs.size() == 1 && node.inputs[0] >= 0) {
      require(scopes_.back().emplace(written.output(0), node.inputs[0]).second, "it makes the value {:?} twice",
              written.output(0));
      return;
    }
    if (node.op == "If") add_branches(node);
    node.dependence = dependence_of(node);
    for (const std::string& name : written.output())
      node.outputs.push_back(name.empty() ? -1 : define(name, node.dependence));
    graph_.nodes.push_back(std::move(node));
  }

  ImportedGraph& graph_;
  std::vector<std::unordered_map<std::string, int>> scopes_;
};

// Empty if Mezzo has it.
std::string what_is_lacked_for(const OnnxNode& node, const std::map<int, int32_t>& unreadable) {
  const auto found = onnx_ops().find(node.op);
  if (found == onnx_ops().end()) return node.op.substr(0, 100);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (i >= found->second.inputs && node.inputs[i] >= 0) return fmt::format("{} with {} inputs", node.op, i + 1);
    if (unreadable.contains(node.inputs[i]))
      return fmt::format("{} of ONNX's type {}", node.op, unreadable.at(node.inputs[i]));
  }
  for (size_t i = found->second.outputs; i < node.outputs.size(); ++i) {
    if (node.outputs[i] >= 0) return fmt::format("{} with {} outputs", node.op, i + 1);
  }
  for (const char* name : {"left_window_size", "right_window_size"}) {
    if (const onnx::Attribute* window = node.attribute(name); window != nullptr && window->integer() >= 0)
      return fmt::format("{} with a {}", node.op, name);
  }
  const onnx::Attribute* type = node.op == "Cast" ? node.attribute("to") : nullptr;
  if (type != nullptr && !dtype_of(static_cast<int32_t>(type->integer())))
    return fmt::format("Cast to ONNX's type {}", type->integer());
  const onnx::Attribute* filter = node.op.starts_with("Conv") ? node.attribute("strides") : nullptr;
  return filter != nullptr && filter->integers_size() > 2
             ? fmt::format("{} over {} axes", node.op, filter->integers_size())
             : "";
}

void require_all_ops(const ImportedGraph& graph, const std::map<int, int32_t>& unreadable) {
  constexpr size_t kMostNamed = 5;
  std::map<std::string, std::vector<std::string>> lacked;
  for (const OnnxNode& node : graph.nodes) {
    if (const std::string op = what_is_lacked_for(node, unreadable); !op.empty() || node.op.empty())
      lacked[op].push_back(node.description());
  }
  std::vector<std::string> entries;
  entries.reserve(lacked.size());
  for (const auto& [op, nodes] : lacked)
    entries.push_back(
        fmt::format("{} ({}{})", op, fmt::join(std::span(nodes).first(std::min(nodes.size(), kMostNamed)), ", "),
                    nodes.size() > kMostNamed ? fmt::format(" and {} more", nodes.size() - kMostNamed) : ""));
  require(entries.empty(), "it has ops that Mezzo lacks: {}", fmt::join(entries, "; "));
  require(std::ranges::none_of(graph.outputs, [&](int value) { return unreadable.contains(value); }),
          "an output has a type that Mezzo lacks");
}

}  // namespace

ImportedGraph::ImportedGraph(const onnx::Model& model) {
  for (const onnx::OperatorSet& set : model.operator_set()) opset = is_standard(set.domain()) ? set.version() : opset;
  require(opset >= kOldestOpset && opset <= kNewestOpset,
          "it has opset {}, and Mezzo reads {} to {}; onnx.version_converter changes that", opset, kOldestOpset,
          kNewestOpset);
  const Folding folding;
  const Scoped any_size(thread_context().most_elements, int64_t{1} << 40);  // these are in the file
  Flattener flattener(*this);
  outputs = flattener.add_graph(model.graph());
  require(!outputs.empty(), "its graph has no output");
  prune();
  require_all_ops(*this, flattener.unreadable);
}

int ImportedGraph::add_value(std::string name, Dependence dependence, int32_t element) {
  elements.push_back(element);
  names.push_back(std::move(name));
  dependences.push_back(dependence);
  fixed.emplace_back();
  return static_cast<int>(fixed.size()) - 1;
}

void ImportedGraph::prune() {
  std::vector<bool> is_needed(fixed.size());
  for (const int value : outputs) is_needed[value] = true;
  for (OnnxNode& node : std::views::reverse(nodes)) {
    for (int& value : node.outputs) value = value >= 0 && is_needed[value] ? value : -1;
    if (std::ranges::max(node.outputs) < 0) continue;
    for (const int value : node.inputs) {
      if (value >= 0) is_needed[value] = true;
    }
    if (node.condition >= 0) is_needed[node.condition] = true;
  }
  std::erase_if(nodes, [](const OnnxNode& node) { return std::ranges::max(node.outputs) < 0; });
  for (size_t value = 0; value < fixed.size(); ++value) {
    if (!is_needed[value]) fixed[value] = {};
  }
}

void ImportedGraph::fold_constants() {
  ConstantBudget budget;
  for (const OnnxNode& node : nodes) {
    if (node.dependence != Dependence::kNothing) continue;
    NodeCall call{node, {}, std::vector(node.inputs.size(), Dependence::kNothing), opset};
    for (const int value : node.inputs) call.inputs.push_back(value >= 0 ? fixed[value] : OnnxValue());
    const OnnxValues results = run_node(call);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] >= 0) budget.spend(fixed[node.outputs[i]] = results[i]);
    }
  }
  std::erase_if(nodes, [](const OnnxNode& node) { return node.dependence == Dependence::kNothing; });
}

OnnxValues run_node(NodeCall& call) try {
  std::optional<Folding> folding;
  if (call.node.dependence <= Dependence::kShapes) folding.emplace();
  OnnxValues results = onnx_ops().find(call.node.op)->second.run(call);
  for (size_t i = 0; i < call.node.outputs.size(); ++i) {
    require(!call.wants(i) || (i < results.size() && results[i].exists()), "it has no output {}", i);
    if (folding && call.wants(i)) results[i].freeze();
  }
  return results;
} catch (const InvalidInput& error) {
  fail("the node {} ({}){}: {}{}", call.node.description(), call.node.written->op(),
       call.node.layer.empty() ? "" : " in " + call.node.layer.substr(0, 200), error.what(),
       call.node.dependence <= Dependence::kShapes && std::string_view(error.what()).ends_with("too large")
           ? " for a constant: it would fill the memory"
           : "");
}

void ConstantBudget::spend(const OnnxValue& constant) {
  if (constant.is_sequence())
    return std::ranges::for_each(constant.items(), [&](const OnnxValue& item) { spend(item); }), void();
  require((bytes_ -= 256 + constant.stored_numel() * size_of(constant.dtype())) >= 0,
          "its constants take over 2 GiB, and would fill the memory");
}

}  // namespace mezzo
