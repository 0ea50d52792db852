#include "mezzo/models/resnet_onnx.h"

#include <fmt/format.h>

#include "mezzo/models/layers.h"
#include "mezzo/models/onnx.pb.h"

namespace mezzo {
namespace {

void describe_port(onnx::Port& port, const std::string& name, const Shape& of_one_image) {
  port.set_name(name);
  onnx::Port::TensorType& type = *port.mutable_type()->mutable_tensor();
  type.set_element(onnx::fp32);
  type.mutable_shape()->add_axis()->set_symbol("batch");
  for (const int64_t size : of_one_image) type.mutable_shape()->add_axis()->set_size(size);
}

// Each method adds nodes, and returns the name of its result.
class GraphWriter {
 public:
  GraphWriter(Module& resnet, onnx::Graph& graph) : resnet_(resnet), weights_(resnet), graph_(graph) {}

  void write() {
    std::string x = add("Relu", "relu", {conv_and_norm("conv1", "bn1", "images")});
    if (weights_.tensors.at("conv1.weight").shape.back() == 7) {
      x = add("MaxPool", "maxpool", {x});
      set_window({3, 3}, 2, 1);
    }
    for (int stage = 1; stage <= 4; ++stage) {
      for (int i = 0; has(fmt::format("layer{}.{}.conv1", stage, i)); ++i)
        x = block(fmt::format("layer{}.{}.", stage, i), x);
    }
    x = add("Flatten", "flatten", {add("GlobalAveragePool", "avgpool", {x})});
    add("Gemm", "logits", {x, weight("fc.weight"), weight("fc.bias")});
    attribute("transB", onnx::Attribute::one_integer).set_integer(1);
  }

 private:
  bool has(const std::string& layer) const { return weights_.tensors.contains(layer + ".weight"); }

  std::string block(const std::string& prefix, const std::string& x) {
    std::string y = x;
    for (int i = 1; has(fmt::format("{}conv{}", prefix, i)); ++i) {
      if (i > 1) y = add("Relu", fmt::format("{}relu{}", prefix, i - 1), {y});
      y = conv_and_norm(fmt::format("{}conv{}", prefix, i), fmt::format("{}bn{}", prefix, i), y);
    }
    const std::string projection = prefix + "downsample.0";
    const std::string shortcut = has(projection) ? conv_and_norm(projection, prefix + "downsample.1", x) : x;
    return add("Relu", prefix + "relu", {add("Add", prefix + "add", {y, shortcut})});
  }

  std::string conv_and_norm(const std::string& conv, const std::string& norm, const std::string& x) {
    const auto& layer = dynamic_cast<const Conv2d&>(resnet_.layer(conv));
    add("Conv", conv, {x, weight(conv + ".weight")});
    set_window({layer.weight.size(1), layer.weight.size(2)}, layer.options().stride, layer.options().padding);
    add("BatchNormalization", norm,
        {conv, weight(norm + ".weight"), weight(norm + ".bias"), weight(norm + ".running_mean"),
         weight(norm + ".running_var")});
    attribute("epsilon", onnx::Attribute::one_float)
        .set_real(dynamic_cast<const BatchNorm&>(resnet_.layer(norm)).options().epsilon);
    return norm;
  }

  std::string weight(const std::string& name) {
    const StoredTensor& stored = weights_.tensors.at(name);
    onnx::Weight& added = *graph_.add_weight();
    added.set_name(name);
    added.set_element(onnx::fp32);
    added.mutable_shape()->Add(stored.shape.begin(), stored.shape.end());
    added.set_content(stored.bytes.data(), stored.bytes.size());
    return name;
  }

  std::string add(const std::string& op, const std::string& name, const std::vector<std::string>& inputs) {
    node_ = graph_.add_node();
    node_->set_op(op);
    node_->set_name(name);
    node_->add_output(name);
    for (const std::string& input : inputs) node_->add_input(input);
    return name;
  }

  // These two are for the newest node.
  onnx::Attribute& attribute(const std::string& name, onnx::Attribute::Kind kind) {
    onnx::Attribute& added = *node_->add_attribute();
    added.set_name(name);
    added.set_kind(kind);
    return added;
  }

  void set_window(Size2 size, Size2 stride, Size2 padding) {
    for (const auto& [name, values] : {std::pair{"kernel_shape", Shape{size.height, size.width}},
                                       {"strides", {stride.height, stride.width}},
                                       {"pads", {padding.height, padding.width, padding.height, padding.width}}}) {
      attribute(name, onnx::Attribute::many_integers).mutable_integers()->Add(values.begin(), values.end());
    }
  }

  Module& resnet_;
  Checkpoint weights_;
  onnx::Graph& graph_;
  onnx::Node* node_ = nullptr;
};

}  // namespace

std::string onnx_of(Module& resnet, const ModelCard& card) {
  onnx::Model model;
  model.set_ir_version(7);
  model.add_operator_set()->set_version(13);
  model.set_producer("Mezzo");
  onnx::Model::Property& property = *model.add_property();
  property.set_key(ModelCard::kKey);
  property.set_value(card.json());

  onnx::Graph& graph = *model.mutable_graph();
  graph.set_name(card.model);
  describe_port(*graph.add_input(), "images", {card.format.channels, card.format.height, card.format.width});
  describe_port(*graph.add_output(), "logits", {std::ssize(card.classes)});
  GraphWriter(resnet, graph).write();
  return model.SerializeAsString();
}

}  // namespace mezzo
