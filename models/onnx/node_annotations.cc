#include "mezzo/models/onnx/annotations.h"

#include <absl/strings/str_split.h>
#include <set>

#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {

namespace {

constexpr const char* kSourceKey = "mezzo.source";

// Of ": Net/blocks: Sequential/blocks.0: Block/linear_3: aten.linear.default".
std::pair<std::string, std::string> layer_and_source_in(const std::string& scopes) {
  const std::vector<std::string> parts = absl::StrSplit(scopes, '/');
  const std::string layer = parts.size() > 1 ? parts.end()[-2] : "";
  const std::vector<std::string> op = absl::StrSplit(parts.back(), '.');
  return {layer.substr(0, layer.find(':')), op.size() > 1 ? op[1] : ""};
}

// The older exporter writes "/layer1/layer1.0/conv1/Conv".
std::string layer_in_name(const std::string& name) {
  std::vector<std::string> parts = absl::StrSplit(name, '/', absl::SkipEmpty());
  std::string layer;
  for (size_t i = 0; i + 1 < parts.size(); ++i) {
    if (i + 2 == parts.size() || !parts[i + 1].starts_with(parts[i] + "."))
      layer += (layer.empty() ? "" : ".") + parts[i];
  }
  return layer;
}

// Of "...aten.embedding.default](args = (%table, %ids, 0), kwargs = {})", each with a comma behind it.
std::string arguments_in(const std::string& call) {
  constexpr std::string_view kStart = "(args = (";
  const size_t begin = call.find(kStart);
  if (begin == std::string::npos) return "";
  return call.substr(begin + kStart.size(), call.rfind("), kwargs") - begin - kStart.size()) + ",";
}

std::string padding_in(const std::string& arguments) {
  const std::vector<std::string> each = absl::StrSplit(arguments, absl::ByAnyChar(", "), absl::SkipEmpty());
  return each.size() > 2 && !each[2].starts_with('-') ? each[2] : "";
}

void annotate_node(onnx::Node& node, int number, const std::set<std::string>& weights, bool is_of_pytorch) {
  OnnxProperties given;
  given.Swap(node.mutable_property());
  auto [layer, source] = layer_and_source_in(property_of(given, "namespace"));
  if (property_of(given, "namespace").empty()) {
    const auto is_named_weight = [&](const std::string& name) {
      return weights.contains(name) && name.find('.') != std::string::npos && !name.starts_with('/');
    };
    const auto weight = std::ranges::find_if(node.input(), is_named_weight);
    layer = node.name().starts_with('/')   ? layer_in_name(node.name())
            : weight != node.input().end() ? weight->substr(0, weight->rfind('.'))
            : is_of_pytorch                ? ""
            : node.name().empty()          ? fmt::format("{}_{}", node.op(), number)
                                           : node.name();
  }
  set_property(*node.mutable_property(), kLayerKey, layer);
  if (source == "embedding" || source == "detach" || source == "scaled_dot_product_attention")
    set_property(*node.mutable_property(), kSourceKey, source);
  const std::string arguments = arguments_in(property_of(given, "pkg.torch.onnx.fx_node"));
  if (source == "embedding") set_property(*node.mutable_property(), kPaddingKey, padding_in(arguments));
  if (!arguments.empty() &&
      std::ranges::any_of(node.input(), [&](const std::string& name) { return weights.contains(name); }))
    set_property(*node.mutable_property(), kArgumentsKey, arguments);
  node.clear_description();
}

// Where attention has dropout, PyTorch's exporter adds a mask of bool to the scores, which is no valid ONNX.
void mend_added_masks(onnx::Graph& graph) {
  std::set<std::string> of_bool;
  for (const auto* ports : {&graph.input(), &graph.inner_value()}) {
    for (const onnx::Port& port : *ports) {
      if (port.type().tensor().element() == onnx::boolean) of_bool.insert(port.name());
    }
  }
  const auto weight = std::ranges::find(graph.weight(), DType::kFloat32,
                                        [](const onnx::Weight& each) { return dtype_of(each.element()); });
  const int32_t floating = weight != graph.weight().end() ? weight->element() : onnx::fp32;
  std::set<std::string> mended;
  google::protobuf::RepeatedPtrField<onnx::Node> given;
  given.Swap(graph.mutable_node());
  for (onnx::Node& node : given) {
    if (node.op() == "Add" && node.input_size() == 2 && of_bool.contains(node.input(1)) &&
        !of_bool.contains(node.input(0))) {
      const std::string mask = std::exchange(*node.mutable_input(1), node.input(1) + "/logarithm");
      if (mended.insert(mask).second) {
        set_integer(add_onnx_node(graph, "Cast", {mask}, mask + "/number", property_of(node.property(), kLayerKey)),
                    "to", floating);
        add_onnx_node(graph, "Log", {mask + "/number"}, node.input(1), property_of(node.property(), kLayerKey));
      }
    }
    graph.mutable_node()->Add(std::move(node));
  }
}

}  // namespace

std::string source_of(const onnx::Node& node) { return property_of(node.property(), kSourceKey); }

std::vector<std::string> lines_of(const std::string& text) { return absl::StrSplit(text, '\n', absl::SkipEmpty()); }

onnx::Node& add_onnx_node(onnx::Graph& graph, const std::string& op, const std::vector<std::string>& inputs,
                          const std::string& output, const std::string& layer) {
  onnx::Node& node = *graph.add_node();
  node.set_op(op);
  node.set_name(output);
  node.mutable_input()->Assign(inputs.begin(), inputs.end());
  node.add_output(output);
  set_property(*node.mutable_property(), kLayerKey, layer);
  return node;
}

void set_integer(onnx::Node& node, const std::string& name, int64_t value) {
  onnx::Attribute& attribute = *node.add_attribute();
  attribute.set_name(name);
  attribute.set_kind(onnx::Attribute::one_integer);
  attribute.set_integer(value);
}

void annotate_nodes(onnx::Model& model) {
  std::set<std::string> weights;
  for (const onnx::Weight& weight : model.graph().weight()) weights.insert(weight.name());
  int number = 0;
  for_each_graph(*model.mutable_graph(), [&](onnx::Graph& graph) {
    for (onnx::Node& node : *graph.mutable_node()) {
      if (model.producer() == "Mezzo" && node.property().empty())
        set_property(*node.mutable_property(), kLayerKey, node.name().substr(0, node.name().find('/')));
      if (std::ranges::count(node.property(), kLayerKey, &onnx::Property::key) == 0)
        annotate_node(node, number, weights, model.producer() == "pytorch");
      ++number;
    }
  });
  mend_added_masks(*model.mutable_graph());
  model.mutable_graph()->clear_inner_value();
}

}  // namespace mezzo
