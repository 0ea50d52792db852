#include "mezzo/framework/export/onnx.h"

#include <algorithm>

#include "mezzo/framework/export/exported_model.h"
#include "mezzo/framework/export/onnx_file.h"
#include "mezzo/framework/kernels/strided.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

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
  // Attributes are numbers here, so that one comes with the op's name.
  const size_t slash = step.op.find('/');
  node.set_op(step.op.substr(0, slash));
  if (slash != std::string::npos) {
    onnx::Attribute& reduction = *node.add_attribute();
    reduction.set_name("reduction");
    reduction.set_kind(onnx::Attribute::one_text);
    reduction.set_text(step.op.substr(slash + 1));
  }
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
  Tensor tensor = moved(without_fetching(constant.tensor), Device::cpu());
  if (constant.channels_first) {
    Shape shape = tensor.shape();
    shape.insert(shape.begin(), 4 - shape.size(), 1);
    const Shape strides = strides_of(shape);
    tensor =
        gather_strided({shape[0], shape[3], shape[1], shape[2]}, tensor, {{strides[0], 1, strides[1], strides[2]}});
  }
  weight.set_element(element_of(tensor.dtype()));
  set_values(weight, tensor);
}

}  // namespace

onnx::Model onnx_model_of(Module& model, const Tensor& example, const OnnxOptions& options) {
  const ExportedModel exported = exported_model(model, example, options);
  onnx::Model written;
  // The oldest set of operators that has them all.
  const bool has_newer = std::ranges::any_of(exported.graph.steps, [](const OnnxGraph::Step& step) {
    return step.op == "LayerNormalization" || step.op == "ScatterElements/add";
  });
  written.set_ir_version(has_newer ? 8 : 7);
  written.add_operator_set()->set_version(has_newer ? 17 : 13);
  written.set_producer("Mezzo");
  for (const auto& [key, value] : options.metadata) set_property(*written.mutable_property(), key, value);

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
  return written;
}

void export_onnx(Module& model, const Tensor& example, const std::filesystem::path& file, const OnnxOptions& options) {
  write_onnx(onnx_model_of(model, example, options), file);
}

}  // namespace mezzo
