#include "mezzo/models/onnx/linear_layers.h"

namespace mezzo {
namespace {

// A value that is a layer's weight, as it is stored or transposed.
struct WeightView {
  OnnxLayer* layer;
  Tensor weight;
  bool is_turned;
};

bool is_plain_matmul(const NodeCall& call) {
  const std::string& op = call.node.op;
  return op == "MatMul" || op == ".Linear" || (op == "Gemm" && !call.flag("transA") && call.real("alpha", 1) == 1);
}

}  // namespace

std::vector<const OnnxLayer*> find_linear_layers(const ImportedGraph& graph, const OnnxLayers& layers) {
  std::map<int, WeightView> views;
  for (const auto& [name, value] : graph.weights) {
    const OnnxValue& weight = graph.fixed[value];
    OnnxLayer* owner = weight.rank() == 2 ? layers.owner_of(weight.compact()) : nullptr;
    if (owner != nullptr) views[value] = {owner, weight.compact(), weight.order()[0] == 1};
  }
  std::vector<const OnnxLayer*> of_nodes(graph.nodes.size());
  std::vector<OnnxLayer*> read_otherwise;
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    const OnnxNode& node = graph.nodes[place];
    const NodeCall call{node};
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!views.contains(node.inputs[i]) || !node.reads_elements_of(i)) continue;
      const auto [layer, weight, is_turned] = views.at(node.inputs[i]);
      if (node.op == "Transpose" || node.op == "Identity" || node.op == "Cast" || node.op == "CastLike") {
        const bool turns = node.op == "Transpose" && call.integers("perm") != Shape{0, 1};
        views[node.outputs[0]] = {layer, weight, is_turned != turns};
      } else if (i == 1 && is_plain_matmul(call)) {
        const bool is_transposed = is_turned == (node.op == "Gemm" && call.flag("transB"));
        if (layer->matrix().defined() && layer->is_transposed() != is_transposed) read_otherwise.push_back(layer);
        layer->set_matrix(weight, is_transposed);
        of_nodes[place] = layer;
      } else {
        read_otherwise.push_back(layer);
      }
    }
  }
  for (OnnxLayer* layer : read_otherwise) {
    require(!layer->has_adapter(), "it reads the weight of {} where its adapter cannot follow", layer->path());
    layer->set_matrix({}, false);
  }
  return of_nodes;
}

}  // namespace mezzo
