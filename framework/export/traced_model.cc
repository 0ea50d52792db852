// Two passes, on other data and at batches of 2 and 3, show what follows the batch's size and what escaped the trace.

#include "mezzo/framework/export/traced_model.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/runtime/require.h"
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

TracedModel::Port port_of(const Tensor& tensor, const OnnxOptions& options) {
  const Shape& s = tensor.shape();
  return {s.size() == 4 && options.channels_first ? Shape{s[0], s[3], s[1], s[2]} : s, tensor.dtype()};
}

void drop_unused(Trace& trace, const Trace::Name& output) {
  std::set<Trace::Name> used = {output};
  const auto is_unused = [&](const Trace::Step& step) {
    return std::ranges::none_of(step.outputs, [&](const Trace::Name& name) { return used.contains(name); });
  };
  for (const Trace::Step& step : std::views::reverse(trace.steps)) {
    if (!is_unused(step)) used.insert(step.inputs.begin(), step.inputs.end());
  }
  std::erase_if(trace.steps, is_unused);
  std::erase_if(trace.constants, [&](const auto& entry) { return !used.contains(entry.first); });
}

TracedModel trace_once(Module& model, const Tensor& input, const OnnxOptions& options) {
  TracedModel traced{.input = port_of(input, options)};
  Trace& trace = traced.trace;
  for (const auto& tensors : {model.parameters(), model.buffers()}) {
    for (const auto& [name, tensor] : tensors)
      trace.name_constant(tensor, name == options.input || name == options.output ? "/" + name : name);
  }
  trace.bind(input, {options.input, input.rank() == 4 && options.channels_first});
  const Scoped<Trace*> tracing(thread_context().trace, &trace);
  const Scoped<Observer*> observing(thread_context().observer, &trace);
  const Tensor output = [&] {
    const Scoped<MemoryWatcher*> watching(thread_context().memory_watcher, &trace);
    return model(input);
  }();
  const Trace::Name last =
      output.rank() == 4 && options.channels_first ? trace.channels_first(output) : trace.of(output);
  trace.steps.push_back({"Identity", {last}, {options.output}});
  traced.output = port_of(output, options);
  drop_unused(trace, options.output);
  for (const Trace::Step& step : trace.steps)
    require(!step.has_no_form, "the op '{}' in {} has no ONNX form", step.op, place_of(step.layer));
  require(!trace.escaped_in,
          "{} reads or changes a value outside ops, which a file cannot hold: by data(), values(), item(), view(), "
          "clone(), copy_from() or fill()",
          place_of(trace.escaped_in.value_or("")));
  return traced;
}

// Puts steps that read the batch's size in the place of constants that differ between the passes.
class BatchOpener {
 public:
  BatchOpener(Trace& trace, const Trace::Name& input) : trace_(trace), input_(input) {}

  void open(const Trace& second) {
    const auto differs = std::ranges::mismatch(trace_.steps, second.steps).in1;
    if (differs != trace_.steps.end())
      fail("{} runs other ops for another batch, so no one trace can stand for it", place_of(differs->layer));
    std::vector<Trace::Step> steps = std::exchange(trace_.steps, {});
    for (Trace::Step& step : steps) {
      for (Trace::Name& name : step.inputs) {
        if (const auto other = second.constants.find(name); other != second.constants.end())
          name = opened(name, other->second, step.op);
      }
      trace_.steps.push_back(std::move(step));
    }
  }

 private:
  Trace::Name opened(const Trace::Name& name, const Trace::Constant& other, const std::string& reader) {
    const Trace::Constant own = trace_.constants.at(name);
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
    return trace_.add("Expand", {own.channels_first ? trace_.channels_first(one) : trace_.of(one),
                                 sizes_between(rows_of(own.tensor), rows_of(other.tensor), false, own.layer)});
  }

  Trace::Name sizes_between(Shape fixed, const Shape& second, bool may_be_open, const std::string& layer) {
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
      return trace_.sizes(fixed);
    }
    if (batch_.empty()) batch_ = trace_.add("Gather", {trace_.add("Shape", {input_}), trace_.sizes({0})});
    return trace_.add("Add", {trace_.add("Mul", {batch_, trace_.sizes(per_row)}), trace_.sizes(fixed)});
  }

  Trace& trace_;
  const Trace::Name& input_;
  Trace::Name batch_;
};

void open_port(TracedModel::Port& port, const TracedModel::Port& second) {
  for (size_t i = 0; i < port.shape.size(); ++i) {
    if (port.shape[i] != second.shape.at(i)) port.shape[i] = port.shape[i] == kFirstBatch ? -1 : -2;
  }
}

}  // namespace

TracedModel trace_model(Module& model, const Tensor& example, const OnnxOptions& options) {
  require(example.rank() >= 1 && example.numel() > 0, "export_onnx: the example must be a batch, not of shape {}",
          example.shape());
  require(!options.input.empty() && !options.output.empty() && options.input != options.output,
          "export_onnx: the input and the output need two names");
  const EvaluationMode mode(model);
  const NoGrad no_grad;
  const Scoped wide(everything_in_fp32(), true);
  const ExecutionScope op_by_op({.deterministic = true, .fuse = false});
  TracedModel first = trace_once(model, batch_like(example, kFirstBatch), options);
  const TracedModel second = trace_once(model, batch_like(example, kSecondBatch), options);
  BatchOpener(first.trace, options.input).open(second.trace);
  drop_unused(first.trace, options.output);
  open_port(first.input, second.input);
  open_port(first.output, second.output);
  return first;
}

}  // namespace mezzo
