#include "mezzo/framework/export/onnx.h"

#include <algorithm>

#include "mezzo/framework/export/exported_model.h"
#include "mezzo/framework/export/onnx.pb.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

onnx::Element element_of(DType dtype) { return dtype == DType::kInt32 ? onnx::i32 : onnx::fp32; }

void write_port(onnx::Port& into, const std::string& name, const ExportedModel::Port& port) {
  into.set_name(name);
  onnx::Port::TensorType& type = *into.mutable_type()->mutable_tensor();
  type.set_element(element_of(port.dtype));
  onnx::Port::Shape& shape = *type.mutable_shape();
  for (const int64_t size : port.shape) {
    onnx::Port::Axis& axis = *shape.add_axis();
    if (size >= 0) axis.set_size(size);
    if (size == -1) axis.set_symbol("batch");
  }
}

void write_node(onnx::Node& node, const OnnxGraph::Step& step) {
  node.set_op(step.op);
  node.set_name(step.outputs.front());
  for (const std::string& input : step.inputs) node.add_input(input);
  for (const std::string& output : step.outputs) node.add_output(output);
  for (const auto& [name, value] : step.attributes) {
    constexpr onnx::Attribute::Kind kKinds[] = {onnx::Attribute::one_integer, onnx::Attribute::one_float,
                                                onnx::Attribute::many_integers};
    onnx::Attribute& attribute = *node.add_attribute();
    attribute.set_name(name);
    attribute.set_kind(kKinds[value.index()]);
    if (const auto* integer = std::get_if<int64_t>(&value)) attribute.set_integer(*integer);
    if (const auto* real = std::get_if<float>(&value)) attribute.set_real(*real);
    if (const auto* integers = std::get_if<Shape>(&value))
      attribute.mutable_integers()->Add(integers->begin(), integers->end());
  }
}

void write_weight(onnx::Weight& weight, const OnnxGraph::Constant& constant) {
  if (!constant.tensor.defined()) {
    weight.set_element(onnx::i64);
    weight.add_shape(std::ssize(constant.sizes));
    return weight.set_content(constant.sizes.data(), constant.sizes.size() * sizeof(int64_t));
  }
  const Tensor tensor =
      constant.tensor.dtype() == DType::kInt32 ? constant.tensor : constant.tensor.detach().to(DType::kFloat32);
  std::vector<int32_t> words(tensor.numel());
  tensor.read_bytes(words.data());
  Shape shape = tensor.shape();
  if (constant.channels_first) {
    shape.insert(shape.begin(), 4 - shape.size(), 1);
    const int64_t pixels = shape[1] * shape[2];
    const int64_t channels = shape[3];
    const std::vector<int32_t> given = words;
    for (int64_t i = 0; i < std::ssize(words); ++i)
      words[(i / (pixels * channels) * channels + i % channels) * pixels + i / channels % pixels] = given[i];
    shape = {shape[0], channels, shape[1], shape[2]};
  }
  weight.set_element(element_of(tensor.dtype()));
  weight.mutable_shape()->Add(shape.begin(), shape.end());
  weight.set_content(words.data(), words.size() * sizeof(int32_t));
}

void set_property(onnx::Model::Property& property, const std::string& key, const std::string& value) {
  property.set_key(key);
  property.set_value(value);
}

// Protobuf holds at most 2 GiB.
void move_weights_out(onnx::Graph& graph, const std::filesystem::path& file) {
  constexpr size_t kSmall = 4096;  // a runtime reads sizes as it builds the graph
  std::vector<std::string> contents;
  size_t offset = 0;
  for (onnx::Weight& weight : *graph.mutable_weight()) {
    if (weight.content().size() <= kSmall) continue;
    const size_t length = contents.emplace_back(std::move(*weight.mutable_content())).size();
    weight.clear_content();
    weight.set_location(1);
    set_property(*weight.add_external(), "location", file.filename());
    set_property(*weight.add_external(), "offset", std::to_string(std::exchange(offset, offset + length)));
    set_property(*weight.add_external(), "length", std::to_string(length));
  }
  write_file(file, {contents.begin(), contents.end()});
}

}  // namespace

void export_onnx(Module& model, const Tensor& example, const std::filesystem::path& file, const OnnxOptions& options) {
  const ExportedModel exported = exported_model(model, example, options);
  onnx::Model written;
  // The oldest set of operators that has them all.
  const bool has_layer_norm = std::ranges::count(exported.graph.steps, "LayerNormalization", &OnnxGraph::Step::op) > 0;
  written.set_ir_version(has_layer_norm ? 8 : 7);
  written.add_operator_set()->set_version(has_layer_norm ? 17 : 13);
  written.set_producer("Mezzo");
  for (const auto& [key, value] : options.metadata) set_property(*written.add_property(), key, value);

  onnx::Graph& graph = *written.mutable_graph();
  graph.set_name("model");
  write_port(*graph.add_input(), options.input, exported.input);
  write_port(*graph.add_output(), options.output, exported.output);
  for (const OnnxGraph::Step& step : exported.graph.steps) write_node(*graph.add_node(), step);
  for (const auto& [name, constant] : exported.graph.constants) {
    onnx::Weight& weight = *graph.add_weight();
    weight.set_name(name);
    write_weight(weight, constant);
  }
  if (written.ByteSizeLong() > 2'000'000'000) move_weights_out(graph, file.string() + ".data");
  write_file(file, {written.SerializeAsString()});
}

}  // namespace mezzo
