#include "mezzo/models/conversion/opset.h"

#include <algorithm>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/onnx/annotations.h"

namespace mezzo {

namespace {

class OpsetRaiser {
 public:
  OpsetRaiser(onnx::Graph& graph, int64_t opset) : graph_(graph), opset_(opset) {
    google::protobuf::RepeatedPtrField<onnx::Node> given;
    given.Swap(graph.mutable_node());
    for (onnx::Node& node : given) {
      require(node.output_size() > 0, "the node {:?} has no output", node.name());
      node.op().ends_with("Softmax") && opset < 13 ? add_over_last_axes(node) : add(node);
    }
  }

 private:
  static std::optional<onnx::Attribute> take(onnx::Node& node, std::string_view name) {
    auto& attributes = *node.mutable_attribute();
    const auto found = std::ranges::find(attributes, name, &onnx::Attribute::name);
    if (found == attributes.end()) return std::nullopt;
    onnx::Attribute taken = *found;
    attributes.erase(found);
    return taken;
  }

  void make_input_of(onnx::Node& node, const std::string& name) {
    const std::optional<onnx::Attribute> given = take(node, name);
    if (!given) return;
    onnx::Weight& weight = *graph_.add_weight();
    weight.set_name(node.output(0) + "/" + name);
    weight.set_element(onnx::i64);
    set_values(weight,
               Tensor::from_integers({given->integers().begin(), given->integers().end()}, {given->integers_size()}));
    node.add_input(weight.name());
  }

  void add(onnx::Node& node) {
    const std::string& op = node.op();
    require(op != "GroupNormalization" || opset_ >= 21,
            "BF16 needs opset 22, where GroupNormalization differs; export it so");
    if (op.starts_with("Reduce") || op == "Squeeze" || op == "Unsqueeze") make_input_of(node, "axes");
    if (op == "Split") make_input_of(node, "split");
    if (op == "Split" && opset_ < 18 && node.input_size() == 1) set_integer(node, "num_outputs", node.output_size());
    if (op == "Dropout") take(node, "ratio");
    if (op == "Resize" && node.input_size() == 4 && !node.input(3).empty()) node.set_input(2, "");
    for (onnx::Attribute& attribute : *node.mutable_attribute()) {
      if (op == "GridSample" && attribute.name() == "mode")
        attribute.set_text(replaced(replaced(attribute.text(), "bilinear", "linear"), "bicubic", "cubic"));
    }
    graph_.add_node()->Swap(&node);
  }

  // Before opset 13, a softmax is over all axes from the given one on.
  void add_over_last_axes(onnx::Node& node) {
    const std::optional<onnx::Attribute> axis = take(node, "axis");
    if (node.input_size() != 1 || (axis && axis->integer() == -1)) return add(node);
    const std::string layer = property_of(node.property(), kLayerKey);
    const std::string input = node.input(0);
    const std::string output = node.output(0);
    set_integer(add_onnx_node(graph_, "Flatten", {input}, output + "/rows", layer), "axis", axis ? axis->integer() : 1);
    add_onnx_node(graph_, "Shape", {input}, output + "/shape", layer);
    node.set_input(0, output + "/rows");
    node.set_output(0, output + "/flat");
    add(node);
    add_onnx_node(graph_, "Reshape", {output + "/flat", output + "/shape"}, output, layer);
  }

  onnx::Graph& graph_;
  int64_t opset_;
};

}  // namespace

void raise_opset_for_bf16(onnx::Model& model) {
  constexpr int64_t kOpset = 22;
  constexpr int64_t kItsIrVersion = 10;
  for (onnx::OperatorSet& set : *model.mutable_operator_set()) {
    if ((!set.domain().empty() && set.domain() != "ai.onnx") || set.version() >= kOpset) continue;
    require(set.version() >= 11, "BF16 needs opset 11 or later, and it has {}; onnx.version_converter changes that",
            set.version());
    for_each_graph(*model.mutable_graph(), [&](onnx::Graph& graph) { OpsetRaiser(graph, set.version()); });
    set.set_version(kOpset);
    model.set_ir_version(std::max(model.ir_version(), kItsIrVersion));
  }
}

}  // namespace mezzo
