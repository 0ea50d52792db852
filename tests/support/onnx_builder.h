#pragma once

#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include "mezzo/framework/export/onnx_file.h"
#include "mezzo/framework/tensor/random.h"
#include "mezzo/models/onnx/annotations.h"

namespace mezzo {

// Small ONNX files, written as PyTorch's exporter writes them.
class OnnxBuilder {
 public:
  explicit OnnxBuilder(int64_t opset = 23) {
    model.set_ir_version(10);
    model.set_producer("pytorch");
    model.add_operator_set()->set_version(opset);
  }

  // A size of -1 may vary.
  std::string input(const std::string& name, const Shape& shape, int32_t element = onnx::fp32) {
    return port(*graph().add_input(), name, shape, element);
  }
  void output(const std::string& name, const Shape& shape = {}) {
    port(*graph().add_output(), name, shape, onnx::fp32);
  }

  std::string constant(const Tensor& values, std::string name = "") {
    if (name.empty()) name = "val_" + std::to_string(count_++);
    onnx::Weight& weight = *graph().add_weight();
    weight.set_name(name);
    weight.set_element(element_of(values.dtype()));
    set_values(weight, values);
    return name;
  }
  std::string number(float value) { return constant(Tensor::full({}, value)); }
  std::string sizes(const Shape& values) { return constant(Tensor::from_integers(values, {std::ssize(values)})); }

  std::string parameter(const std::string& name, const Shape& shape) {
    return declare(name, "PARAMETER"), constant(random_normal(shape, 0.3F), name);
  }
  std::string buffer(const std::string& name, const Tensor& values, bool is_persistent = true) {
    return declare(name, "BUFFER", is_persistent ? " persistent=True" : " persistent=False"), constant(values, name);
  }
  void declare(const std::string& name, const std::string& kind, const std::string& rest = "") {
    constexpr const char* kKey = "pkg.torch.export.ExportedProgram.graph_signature";
    set_property(
        *graph().mutable_property(), kKey,
        property_of(graph().property(), kKey) + "p_" + name + ": " + kind + " target='" + name + "'" + rest + "\n");
  }

  // `attributes` are in protobuf's text format, such as R"(name: "axis" integer: 1)".
  std::string node(const std::string& op, const std::vector<std::string>& inputs,
                   const std::vector<std::string>& attributes = {}) {
    std::string name = "value_" + std::to_string(count_++);
    onnx::Node& added = add_onnx_node(graph(), op, inputs, name, "");
    added.clear_property();
    set_property(*added.mutable_property(), "namespace", ": Net/" + layer + ": Layer/op: aten." + source + ".default");
    for (const std::string& text : attributes)
      EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, added.add_attribute())) << text;
    return name;
  }

  std::string linear(const std::string& name, const std::string& x, int64_t in, int64_t out) {
    layer = name;
    const std::string product = node("MatMul", {x, node("Transpose", {parameter(name + ".weight", {out, in})})});
    return node("Add", {product, parameter(name + ".bias", {out})});
  }

  std::string conv(const std::string& name, const std::string& x, int64_t in, int64_t out) {
    layer = name;
    const std::string weight = parameter(name + ".weight", {out, in, 3, 3});
    const std::string zeros =
        node("Expand", {node("CastLike", {number(0), x}), node("Shape", {weight}, {R"(name: "end" integer: 1)"})});
    return node("Conv", {x, weight, zeros}, {R"(name: "pads" integers: [1, 1, 1, 1])"});
  }

  std::string norm(const std::string& name, const std::string& x, int64_t width) {
    layer = name;
    return node("BatchNormalization", {x, parameter(name + ".weight", {width}), parameter(name + ".bias", {width}),
                                       buffer(name + ".running_mean", Tensor::zeros({width})),
                                       buffer(name + ".running_var", Tensor::full({width}, 1))});
  }

  std::string drop_path(const std::string& name, const std::string& x, float kept) {
    layer = name;
    const std::string shape = node("Concat", {node("Shape", {x}, {R"(name: "end" integer: 1)"}), sizes({1, 1, 1})});
    const std::string draws = node("RandomUniformLike", {node("ConstantOfShape", {shape})});
    const std::string mask = node("CastLike", {node("Less", {draws, node("CastLike", {number(kept), draws})}), x});
    return node("Mul", {x, node("Div", {mask, number(kept)})});
  }

  std::string write(const std::string& file) const { return write_onnx(model, file), file; }
  onnx::Graph& graph() { return *model.mutable_graph(); }

  onnx::Model model;
  // Of the nodes that follow.
  std::string layer;
  std::string source = "op";

 private:
  static std::string port(onnx::Port& into, const std::string& name, const Shape& shape, int32_t element) {
    into.set_name(name);
    onnx::Port::TensorType& type = *into.mutable_type()->mutable_tensor();
    type.set_element(element);
    for (const int64_t size : shape)
      size < 0 ? type.mutable_shape()->add_axis()->set_symbol("n") : type.mutable_shape()->add_axis()->set_size(size);
    return name;
  }

  int count_ = 0;
};

// Of 8x8 images, with a residual block.
inline OnnxBuilder small_classifier(int64_t batch = -1, float kept = 0.75F) {
  OnnxBuilder net;
  const std::string stem =
      net.node("Relu", {net.norm("bn1", net.conv("conv1", net.input("x", {batch, 3, 8, 8}), 3, 8), 8)});
  const std::string branch =
      net.drop_path("blocks.0.drop_path", net.norm("blocks.0.bn", net.conv("blocks.0.conv", stem, 8, 8), 8), kept);
  net.layer = "blocks.0";
  const std::string sum = net.node(
      "Add", {stem, net.node("Mul", {branch, net.buffer("blocks.0.gain",
                                                        Tensor::from_values({1, 2, 1, 2, 1, 2, 1, 2}, {8, 1, 1}))})});
  net.layer = "pool";
  const std::string features =
      net.node("Reshape", {net.node("ReduceMean", {sum, net.sizes({-1, -2})}), net.sizes({batch, 8})});
  net.output(
      net.linear("fc",
                 net.node("Dropout", {features, net.number(1 - kept), net.constant(Tensor::full({}, 1, DType::kBool))}),
                 8, 5),
      {batch, 5});
  return net;
}

}  // namespace mezzo
