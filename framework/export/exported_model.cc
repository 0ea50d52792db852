// Two passes, on other data and at batches of 2 and 3, show what follows the batch's size and what escaped the graph.

#include "mezzo/framework/export/exported_model.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/framework/train/evaluate.h"

namespace mezzo {
namespace {

constexpr int64_t kFirstBatch = 2;
constexpr int64_t kSecondBatch = 3;

std::string place_of(const std::string& layer) { return layer.empty() ? "the model's forward()" : "layer " + layer; }

Tensor batch_like(const Tensor& example, int64_t rows) {
  const std::vector<float> given = example.values();
  Shape shape = example.shape();
  shape[0] = rows;
  std::vector<float> values(given.size() / example.size(0) * rows);
  for (size_t i = 0; i < values.size(); ++i)
    values[i] =
        given[i % given.size()] + (is_floating(example.dtype()) ? static_cast<float>(rows * (1 + i % 7)) / 64 : 0);
  return Tensor::from_values(values, shape, is_floating(example.dtype()) ? DType::kFloat32 : example.dtype(),
                             example.device());
}

ExportedModel::Port port_of(const Tensor& tensor, const OnnxOptions& options) {
  const Shape& s = tensor.shape();
  return {s.size() == 4 && options.channels_first ? Shape{s[0], s[3], s[1], s[2]} : s, tensor.dtype()};
}

void drop_unused(OnnxGraph& graph, const OnnxGraph::Name& output) {
  std::set<OnnxGraph::Name> used = {output};
  const auto is_unused = [&](const OnnxGraph::Step& step) {
    return std::ranges::none_of(step.outputs, [&](const OnnxGraph::Name& name) { return used.contains(name); });
  };
  for (const OnnxGraph::Step& step : std::views::reverse(graph.steps)) {
    if (!is_unused(step)) used.insert(step.inputs.begin(), step.inputs.end());
  }
  std::erase_if(graph.steps, is_unused);
  std::erase_if(graph.constants, [&](const auto& entry) { return !used.contains(entry.first); });
}

ExportedModel read_one_pass(Module& model, const Tensor& input, const OnnxOptions& options) {
  ExportedModel exported{.input = port_of(input, options)};
  OnnxGraph& graph = exported.graph;
  for (const auto& tensors : {model.parameters(), model.buffers()}) {
    for (const auto& [name, tensor] : tensors)
      graph.name_constant(tensor, name == options.input || name == options.output ? "/" + name : name);
  }
  graph.bind(input, {options.input, input.rank() == 4 && options.channels_first});
  const Tensor output = [&] {
    const Scoped<GraphReader*> reading(thread_context().graph_reader, &graph);
    return model(input);
  }();
  const OnnxGraph::Name last =
      output.rank() == 4 && options.channels_first ? graph.channels_first(output) : graph.of(output);
  graph.steps.push_back({"Identity", {last}, {options.output}});
  exported.output = port_of(output, options);
  drop_unused(graph, options.output);
  for (const OnnxGraph::Step& step : graph.steps)
    require(!step.has_no_form, "the op '{}' in {} has no ONNX form", step.op, place_of(step.layer));
  require(!graph.escaped_in,
          "{} reads or changes a value outside ops, which a file cannot hold: by data(), values(), item(), view(), "
          "clone(), copy_from() or fill()",
          place_of(graph.escaped_in.value_or("")));
  return exported;
}

// Puts steps that read the batch's size in the place of constants that differ between the passes.
class BatchOpener {
 public:
  BatchOpener(OnnxGraph& graph, const OnnxGraph::Name& input) : graph_(graph), input_(input) {}

  void open(const OnnxGraph& second) {
    const auto differs = std::ranges::mismatch(graph_.steps, second.steps).in1;
    if (differs != graph_.steps.end())
      fail("{} runs other ops for another batch, so no one graph can stand for it", place_of(differs->layer));
    std::vector<OnnxGraph::Step> steps = std::exchange(graph_.steps, {});
    for (OnnxGraph::Step& step : steps) {
      for (OnnxGraph::Name& name : step.inputs) {
        if (const auto other = second.constants.find(name); other != second.constants.end())
          name = opened(name, other->second, step.op);
      }
      graph_.steps.push_back(std::move(step));
    }
  }

 private:
  OnnxGraph::Name opened(const OnnxGraph::Name& name, const OnnxGraph::Constant& other, const std::string& reader) {
    const OnnxGraph::Constant own = graph_.constants.at(name);
    if (!own.tensor.defined())
      return own.sizes == other.sizes ? name : sizes_between(own.sizes, other.sizes, reader == "Reshape", own.layer);
    if (own.tensor.impl().storage == other.tensor.impl().storage && own.tensor.shape() == other.tensor.shape())
      return name;
    const std::vector<float> values = own.tensor.values();
    const std::vector<float> others = other.tensor.values();
    if (own.tensor.shape() == other.tensor.shape() && values == others) return name;

    // One row again and again, such as a first state of zeros.
    Shape row = own.tensor.shape();
    const bool has_rows = row != other.tensor.shape() && !values.empty() && !row.empty();
    const std::vector<float> first(values.begin(), values.begin() + (has_rows ? std::ssize(values) / row[0] : 0));
    const auto repeats = [&](const std::vector<float>& all) {
      for (size_t i = 0; i < all.size(); ++i) {
        if (all[i] != first[i % first.size()]) return false;
      }
      return true;
    };
    require(has_rows && repeats(values) && repeats(others),
            "{} uses a value that depends on the batch and that no op made, such as its size", place_of(own.layer));
    row[0] = 1;
    const Tensor one = Tensor::from_values(first, row, own.tensor.dtype());
    const auto rows_of = [&](const Tensor& tensor) {
      Shape shape(own.channels_first ? 4 : tensor.rank(), 1);
      shape[0] = tensor.size(0);
      return shape;
    };
    return graph_.add("Expand", {own.channels_first ? graph_.channels_first(one) : graph_.of(one),
                                 sizes_between(rows_of(own.tensor), rows_of(other.tensor), false, own.layer)});
  }

  OnnxGraph::Name sizes_between(Shape fixed, const Shape& second, bool may_be_open, const std::string& layer) {
    Shape per_row(fixed.size());
    for (size_t i = 0; i < fixed.size(); ++i) {
      if (fixed[i] == second.at(i)) continue;
      per_row[i] = fixed[i] / kFirstBatch;
      require(fixed[i] == per_row[i] * kFirstBatch && second[i] == per_row[i] * kSecondBatch,
              "{} uses a size that is neither fixed nor a multiple of the batch's", place_of(layer));
      fixed[i] = 0;
    }
    if (may_be_open && std::ranges::count(per_row, 0) + 1 == std::ssize(per_row)) {
      fixed[std::ranges::max_element(per_row) - per_row.begin()] = -1;
      return graph_.sizes(fixed);
    }
    if (batch_.empty()) batch_ = graph_.add("Gather", {graph_.add("Shape", {input_}), graph_.sizes({0})});
    return graph_.add("Add", {graph_.add("Mul", {batch_, graph_.sizes(per_row)}), graph_.sizes(fixed)});
  }

  OnnxGraph& graph_;
  const OnnxGraph::Name& input_;
  OnnxGraph::Name batch_;
};

void open_port(ExportedModel::Port& port, const ExportedModel::Port& second) {
  for (size_t i = 0; i < port.shape.size(); ++i) {
    if (port.shape[i] != second.shape.at(i)) port.shape[i] = port.shape[i] == kFirstBatch ? -1 : -2;
  }
}

// A pass on images of other, odd sizes; nothing if its graph differs from the first's.
std::optional<ExportedModel> at_another_image_size(Module& model, const Tensor& example, const ExportedModel& first,
                                                   const OnnxOptions& options) try {
  const Tensor images = Tensor::zeros({1, (example.size(1) + 36) | 1, (example.size(2) + 18) | 1, example.size(3)},
                                      example.dtype(), example.device());
  ExportedModel other = read_one_pass(model, batch_like(images, kFirstBatch), options);
  const auto is_same = [](const auto& a, const auto& b) {
    const Tensor& own = a.second.tensor;
    const Tensor& theirs = b.second.tensor;
    return a.first == b.first && a.second.sizes == b.second.sizes && own.defined() == theirs.defined() &&
           (!own.defined() || (own.shape() == theirs.shape() &&
                               (own.impl().storage == theirs.impl().storage || own.values() == theirs.values())));
  };
  if (first.graph.steps != other.graph.steps ||
      !std::ranges::equal(first.graph.constants, other.graph.constants, is_same))
    return std::nullopt;
  return other;
} catch (const InvalidInput&) {
  return std::nullopt;
}

void open_sizes(ExportedModel::Port& port, const ExportedModel::Port& other) {
  for (size_t i = 1; i < port.shape.size(); ++i) {
    if (port.shape[i] >= 0 && port.shape[i] != other.shape.at(i)) port.shape[i] = -2;
  }
}

}  // namespace

ExportedModel exported_model(Module& model, const Tensor& example, const OnnxOptions& options) {
  require(example.rank() >= 1 && example.numel() > 0, "export_onnx: the example must be a batch, not of shape {}",
          example.shape());
  require(!options.input.empty() && !options.output.empty() && options.input != options.output,
          "export_onnx: the input and the output need two names");
  const EvaluationMode mode(model);
  const NoGrad no_grad;
  const Scoped wide(everything_in_fp32(), true);
  const ExecutionScope op_by_op({.deterministic = true, .fuse = false});
  ExportedModel first = read_one_pass(model, batch_like(example, kFirstBatch), options);
  const ExportedModel second = read_one_pass(model, batch_like(example, kSecondBatch), options);
  const std::optional<ExportedModel> resized = options.any_image_size && example.rank() == 4
                                                   ? at_another_image_size(model, example, first, options)
                                                   : std::nullopt;
  BatchOpener(first.graph, options.input).open(second.graph);
  drop_unused(first.graph, options.output);
  open_port(first.input, second.input);
  open_port(first.output, second.output);
  if (resized) open_sizes(first.input, resized->input), open_sizes(first.output, resized->output);
  return first;
}

}  // namespace mezzo
