#include "mezzo/models/onnx/onnx_model.h"

#include "mezzo/models/onnx/annotations.h"
#include "mezzo/models/onnx/functions.h"
#include "mezzo/models/onnx/parts.h"

namespace mezzo {

namespace {

AxisOrder outer_order(int rank, const OnnxModelOptions& options) {
  return rank == 4 && options.channels_first ? channels_last(4) : plain_order(rank);
}

Tensor checked_input(const Tensor& given, const OnnxModel::Port& port, bool has_shape, Device device) {
  const auto fits = [](int64_t size, int64_t declared) { return declared < 0 || size == declared; };
  require(
      !has_shape || std::ranges::equal(given.shape(), port.shape, fits), "its input {:?} has the shape {}, not {}{}",
      port.name, port.shape, given.shape(),
      given.rank() > 0 && given.rank() == std::ssize(port.shape) && port.shape[0] >= 0 && given.size(0) != port.shape[0]
          ? "; export it with dynamic_shapes for other batch sizes"
          : "");
  require(
      given.device() == device && (port.dtype == DType::kBool || is_floating(given.dtype()) == is_floating(port.dtype)),
      "its input {:?} must be {} on {}, not {} on {}", port.name,
      is_floating(port.dtype) ? "floating-point" : "integers", device.name(), name_of(given.dtype()),
      given.device().name());
  return is_floating(port.dtype) || given.dtype() == port.dtype ? given : given.to(port.dtype);
}

}  // namespace

OnnxSource OnnxSource::read(const std::filesystem::path& file) { return of(read_onnx(file), file.string()); }

OnnxSource OnnxSource::of(onnx::Model model, const std::string& name) {
  OnnxSource source{std::move(model), name};
  naming_file(source.name, [&] {
    inline_functions(source.model);
    annotate_nodes(source.model);
    annotate_weights(source.model);
  });
  return source;
}

OnnxModel::OnnxModel(const std::filesystem::path& file, const OnnxModelOptions& options)
    : OnnxModel(OnnxSource::read(file), options) {}

OnnxModel::OnnxModel(OnnxSource source, const OnnxModelOptions& options) {
  naming_file(std::string(source.name), [&] {
    parts_ = std::make_unique<Parts>(std::move(source), options);
    ImportedGraph& graph = parts_->graph;
    graph.fold_constants();
    OnnxLayers layers(*this);
    for (onnx::Weight& weight : *parts_->source.model.mutable_graph()->mutable_weight()) {
      if (!graph.weights.contains(weight.name())) continue;
      const Tensor values =
          parts_->source.is_blank && !weight.has_content() ? Tensor::zeros(shape_of(weight)) : values_of(weight);
      drop_values(weight);
      graph.fixed[graph.weights.at(weight.name())] = parts_->weights[weight.name()] = layers.add(weight, values);
    }
    restore_ops(graph);
    parts_->runner.emplace(graph, layers);
  });
}

OnnxModel::OnnxModel(OnnxModel&&) noexcept = default;
OnnxModel::~OnnxModel() = default;

std::pair<size_t, std::vector<std::string>> OnnxModel::add_graph(OnnxSource source) {
  std::map<std::string, OnnxValue> known;
  for (const onnx::Weight& weight : parts_->source.model.graph().weight()) {
    const auto own = parts_->weights.find(weight.name());
    if (own == parts_->weights.end()) continue;
    known.insert(*own);
    for (const std::string& tie : lines_of(property_of(weight.property(), kTiesKey))) known[tie] = own->second;
  }
  std::vector<std::string> strangers;
  for (onnx::Weight& weight : *source.model.mutable_graph()->mutable_weight()) {
    const bool is_known = known.contains(weight.name());
    if (!is_known && role_of(weight) == WeightRole::kParameter) strangers.push_back(weight.name());
    set_role(weight, is_known ? WeightRole::kParameter : WeightRole::kConstant);
    if (is_known) drop_values(weight);
  }
  naming_file(std::string(source.name), [&] {
    auto parts = std::make_unique<Parts>(std::move(source), parts_->options);
    parts->graph.fold_constants();
    for (const auto& [name, value] : parts->graph.weights) parts->graph.fixed[value] = known.at(name);
    restore_ops(parts->graph);
    OnnxLayers layers = OnnxLayers::of_finished(*this);
    parts->runner.emplace(parts->graph, layers);
    other_graphs_.push_back(std::move(parts));
  });
  return {other_graphs_.size(), strangers};
}

std::vector<OnnxModel::Port> OnnxModel::inputs() const { return parts_->inputs(); }

std::vector<OnnxModel::Port> OnnxModel::Parts::inputs() const {
  std::vector<Port> ports;
  for (const onnx::Port* port : graph.input_ports) {
    const onnx::Port::TensorType& type = port->type().tensor();
    Shape shape;
    for (const int axis : outer_order(type.shape().axis_size(), options))
      shape.push_back(type.shape().axis(axis).has_size() ? std::max<int64_t>(type.shape().axis(axis).size(), -1) : -1);
    ports.push_back({port->name(), dtype_of(type.element()).value_or(DType::kFloat32), shape});
  }
  return ports;
}

std::vector<std::string> OnnxModel::output_names() const {
  std::vector<std::string> names;
  for (const onnx::Port& port : parts_->source.model.graph().output()) names.push_back(port.name());
  return names;
}

bool OnnxModel::has_folded_norms() const {
  return !property_of(parts_->source.model.graph().property(), kFoldedKey).empty();
}

std::vector<std::string> OnnxModel::lacked_tensors() const {
  return lines_of(property_of(parts_->source.model.graph().property(), kLackedKey));
}

std::vector<Tensor> OnnxModel::compute(Parts& parts, const std::vector<Tensor>& given) {
  return naming_file(parts.source.name, [&] {
    const std::vector<Port> ports = parts.inputs();
    require(given.size() == ports.size(), "it has {} inputs, and was given {}; run() takes them all", ports.size(),
            given.size());
    OnnxValues values;
    for (size_t i = 0; i < ports.size(); ++i)
      values.emplace_back(
          checked_input(given[i], ports[i], parts.graph.input_ports[i]->type().tensor().has_shape(), device()),
          outer_order(given[i].rank(), parts.options));
    std::vector<Tensor> outputs;
    for (const OnnxValue& value : parts.runner->run(*this, values))
      outputs.push_back(value.dense(outer_order(value.rank(), parts.options)));
    return outputs;
  });
}

Tensor OnnxModel::forward(const Tensor& x) { return compute(*parts_, {x}).front(); }

std::vector<Tensor> OnnxModel::run(const std::vector<Tensor>& inputs) { return run_graph(0, inputs); }

std::vector<Tensor> OnnxModel::run_graph(size_t graph, const std::vector<Tensor>& inputs) {
  Parts& parts = graph == 0 ? *parts_ : *other_graphs_.at(graph - 1);
  std::vector<Tensor> outputs;
  const Tensor first = call([&] { return (outputs = compute(parts, inputs)).front(); });
  outputs.front() = first;
  return outputs;
}

std::map<std::string, Tensor> OnnxModel::run_named(const std::map<std::string, Tensor>& given) {
  std::vector<Tensor> ordered;
  for (const Port& port : inputs()) {
    require(given.contains(port.name), "{}: its input {:?} is missing", parts_->source.name, port.name);
    ordered.push_back(given.at(port.name));
  }
  const std::vector<Tensor> outputs = run(ordered);
  std::map<std::string, Tensor> named;
  for (size_t i = 0; const std::string& name : output_names()) named[name] = outputs[i++];
  return named;
}

}  // namespace mezzo
