#include "mezzo/models/onnx/onnx_model.h"

#include <ranges>
#include <set>

#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/models/lora/lora.h"
#include "mezzo/models/onnx/annotations.h"
#include "mezzo/models/onnx/parts.h"

namespace mezzo {

namespace {

// Under PyTorch's names.
std::map<std::string, StoredTensor> kept_constants(const onnx::Graph& graph) {
  static const std::map<DType, std::string> kNames = {{DType::kFloat32, "F32"},
                                                      {DType::kInt32, "I32"},
                                                      {DType::kInt64, "I64"},
                                                      {DType::kUInt8, "U8"},
                                                      {DType::kBool, "BOOL"}};
  std::map<std::string, StoredTensor> kept;
  for (const onnx::Weight& weight : graph.weight()) {
    if (role_of(weight) != WeightRole::kKept) continue;
    const Tensor values = values_of(weight);
    StoredTensor& stored =
        kept[weight.name()] = {kNames.at(values.dtype()), values.shape(), std::vector<uint8_t>(values.bytes())};
    values.read_bytes(stored.bytes.data());
  }
  return kept;
}

}  // namespace

void drop_unread_nodes(onnx::Graph& graph) {
  std::set<std::string> read;
  const auto note_reads = [&](onnx::Graph& inner) {
    for (const onnx::Port& port : inner.output()) read.insert(port.name());
    for (const onnx::Node& node : inner.node()) read.insert(node.input().begin(), node.input().end());
  };
  for (const onnx::Port& port : graph.output()) read.insert(port.name());
  for (onnx::Node& node : std::views::reverse(*graph.mutable_node())) {
    if (std::ranges::none_of(node.output(),
                             [&](const std::string& name) { return !name.empty() && read.contains(name); }))
      node.Clear();
    read.insert(node.input().begin(), node.input().end());
    for (onnx::Attribute& attribute : *node.mutable_attribute()) {
      if (attribute.has_graph()) for_each_graph(*attribute.mutable_graph(), note_reads);
    }
  }
  auto& nodes = *graph.mutable_node();
  nodes.erase(std::remove_if(nodes.begin(), nodes.end(), [](const onnx::Node& node) { return node.output().empty(); }),
              nodes.end());
}

void set_to_evaluation(onnx::Model& model) {
  onnx::Graph& graph = *model.mutable_graph();
  std::map<std::string, std::string> undropped;
  if (std::ranges::count(graph.node(), "RandomUniformLike", &onnx::Node::op) > 0) {
    ImportedGraph restored(model);
    restored.fold_constants();
    restore_ops(restored);
    for (const OnnxNode& node : restored.nodes) {
      if (node.op == ".DropPath") undropped[node.written->output(0)] = restored.names[node.inputs[0]];
    }
  }
  const auto is_stored = [&](const std::string& name) {
    return std::ranges::count(graph.weight(), name, &onnx::Weight::name) > 0;
  };
  for_each_graph(graph, [&](onnx::Graph& each) {
    for (onnx::Node& node : *each.mutable_node()) {
      if (node.op() == "Dropout" && node.input_size() == 3) node.mutable_input()->RemoveLast();
      if (node.op() == "BatchNormalization" && node.output_size() > 1 && node.input_size() == 5 &&
          is_stored(node.input(3))) {
        node.mutable_output()->DeleteSubrange(1, node.output_size() - 1);
        for (onnx::Attribute& attribute : *node.mutable_attribute()) {
          if (attribute.name() == "training_mode") attribute.set_integer(0);
        }
      }
      if (node.output().empty() || !undropped.contains(node.output(0))) continue;
      node.set_op("Identity");
      node.clear_input();
      node.add_input(undropped.at(node.output(0)));
    }
  });
  drop_unread_nodes(graph);
}

Checkpoint OnnxModel::state_dict() const {
  Checkpoint weights = merged_weights(*this);
  for (const auto& [other, listed] : tied_names()) weights.tensors[other] = weights.tensors.at(listed);
  weights.tensors.merge(kept_constants(parts_->source.model.graph()));
  return weights;
}

void OnnxModel::load_state_dict(Checkpoint weights) {
  for (const auto& [name, own] : kept_constants(parts_->source.model.graph())) {
    const auto theirs = weights.tensors.extract(name);
    require(!theirs || theirs.mapped() == own, "{}: its {} differs from the constant in {}", weights.source, name,
            parts_->source.name);
  }
  weights.restore(*this);
}

OnnxSource OnnxModel::source(const std::map<std::string, std::string>& metadata) const {
  onnx::Model model = parts_->source.model;
  onnx::Graph& graph = *model.mutable_graph();
  std::map<const TensorImpl*, const AdaptableLayer*> adapted;
  for (const AdaptableLayer* layer : adapted_layers(*this)) adapted[&layer->matrix().impl()] = layer;
  for (onnx::Weight& weight : *graph.mutable_weight()) {
    const auto own = parts_->weights.find(weight.name());
    if (own == parts_->weights.end()) continue;
    const OpInterior no_op;
    const Tensor master = own->second.compact();
    const auto layer = adapted.find(&master.impl());
    const Tensor values = own->second
                              .with(layer != adapted.end() ? layer->second->merged_matrix()
                                                           : moved(without_fetching(master), Device::cpu()))
                              .plain();
    const bool is_narrow = weight.element() == onnx::fp16;
    require(!is_narrow || std::ranges::all_of(converted(values, DType::kFloat16).values(), is_finite),
            "{}: {:?} no longer fits the file's FP16", parts_->source.name, weight.name());
    set_values(weight, values);
  }
  set_to_evaluation(model);
  for (const auto& [key, value] : metadata) set_property(*model.mutable_property(), key, value);
  return {std::move(model), parts_->source.name};
}

void OnnxModel::save(const std::filesystem::path& file, const std::map<std::string, std::string>& metadata) const {
  write_onnx(source(metadata).model, file);
}

}  // namespace mezzo
