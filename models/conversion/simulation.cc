#include "mezzo/models/conversion/simulation.h"

#include "mezzo/framework/numerics/gap.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/draws.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/elementwise/elementwise.h"

namespace mezzo {

namespace {

Tensor rounded(const Tensor& x, DType type, int exponent) {
  Tensor y = Tensor::empty(x.shape());
  const Elements from(x);
  auto* to = y.data<float>();
  const float up = std::ldexp(1.0F, exponent);
  const float down = std::ldexp(1.0F, -exponent);
  parallel_for(x.numel(), 4 * Elements::kChunk, [&](int64_t begin, int64_t end) {
    const std::span values(to + begin, to + end);
    from.read(begin, values);
    for (float& each : values) each *= up;
    Elements(type).round(values);
    for (float& each : values) each *= down;
  });
  return y;
}

// A constant stays one, since ops take a number by another path.
OnnxValue with_elements(const OnnxValue& like, const Tensor& elements) {
  OnnxValue value = like.with(elements);
  if (like.is_constant()) value.freeze();
  return value;
}

}  // namespace

Rounding Rounding::as_written(const InferenceGraph& net) {
  Rounding rounding(net);
  rounding.is_as_written = true;
  for (int node = 0; node < net.node_count(); ++node) {
    if (const std::vector results = net.results_of(node); !results.empty())
      rounding.types[node] = half_type_of(net.graph.elements[results[0]]);
  }
  return rounding;
}

double error_between(const ModelOutputs& actual, const ModelOutputs& exact) {
  double worst = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    const double error = actual[i].size() == exact[i].size() ? relative_error(actual[i], exact[i]) : NAN;
    worst = std::isnan(error) ? INFINITY : std::max(worst, error);
  }
  return worst;
}

OnnxValues tensors_of(const OnnxValue& value) { return value.is_sequence() ? value.items() : OnnxValues{value}; }

OnnxValue Simulation::stored(int value, const OnnxValue& exact, DType type) const {
  if (type == DType::kFloat32 || !net_.is_float(value) || !exact.exists() || exact.is_sequence()) return exact;
  return with_elements(exact, rounded(exact.compact(), type, rounding_.exponents[value]));
}

void Simulation::show(int value, const OnnxValue& computed) const {
  if (!on_value || !net_.is_float(value)) return;
  for (const OnnxValue& item : tensors_of(computed)) on_value(value, item.compact());
}

Simulation::Frame Simulation::start(const OnnxValues& batch) const {
  Frame frame;
  for (size_t i = 0; i < batch.size(); ++i) {
    const int value = net_.graph.inputs[i];
    show(value,
         frame[value] = stored(value, batch[i],
                               rounding_.is_as_written ? half_type_of(net_.graph.elements[value]) : DType::kFloat32));
  }
  return frame;
}

OnnxValue Simulation::value_in(const Frame& frame, int value) const {
  if (value < 0) return {};
  if (const auto found = frame.find(value); found != frame.end()) return found->second;
  const OnnxValue& fixed = net_.graph.fixed[value];
  return is_half(fixed.dtype()) ? with_elements(fixed, converted(fixed.compact(), DType::kFloat32)) : fixed;
}

std::optional<OnnxValues> Simulation::inputs_of(const Frame& frame, int node) const {
  const OnnxNode& own = net_.node(node);
  if (own.condition >= 0) {
    const OnnxValue condition = value_in(frame, own.condition);
    if (!condition.exists() || condition.numel() != 1 || (condition.integers()[0] != 0) != own.branch)
      return std::nullopt;
  }
  OnnxValues inputs;
  // Rounding the rows of a table makes them FP32, so the table need not be.
  const auto is_table = [&](int value) {
    return own.op == "Gather" && rounding_.is_narrow(node) && value >= 0 && net_.is_constant(value);
  };
  for (const int value : own.inputs)
    inputs.push_back(is_table(value) ? net_.graph.fixed[value] : value_in(frame, value));
  return inputs;
}

OnnxValues Simulation::compute(int node, OnnxValues inputs, bool alone) const {
  const OnnxNode& own = net_.node(node);
  const DType type = rounding_.types[node];
  NodeCall call{own, std::move(inputs), {}, net_.graph.opset};
  if (const float floor = rounding_.mask_floors[node]; rounding_.is_narrow(node) && std::isfinite(floor))
    call.inputs[3] = call[3].with(clamp(call[3].compact(), floor, INFINITY));
  for (size_t i = 0; i < own.inputs.size(); ++i) {
    const int value = own.inputs[i];
    call.dependences.push_back(value >= 0 ? net_.graph.dependences[value] : Dependence::kNothing);
    if (net_.is_operand(node, i) && !rounding_.is_as_written && !traits_of(own).is_view &&
        (alone || !rounding_.is_narrow(net_.makers[value])))
      call.inputs[i] = stored(value, call.inputs[i], type);
  }
  if (const int scores = net_.scores[node]; scores >= 0) {
    call.on_scores = [=, this](const Tensor& exact) {
      const OnnxValue kept = stored(scores, exact, type);
      return show(scores, kept), kept.compact();
    };
  }
  // Each run draws the same values.
  const Draws draws = own.op.starts_with("Random") ? Draws::on(Device::cpu(), node) : Draws();
  const Scoped<const Draws*> drawing(thread_context().draws, draws.counter.defined() ? &draws : nullptr);
  OnnxValues outputs = naming_file(net_.source.name, [&] { return run_node(call); });
  for (size_t i = 0; i < own.outputs.size(); ++i) {
    if (own.outputs[i] >= 0) show(own.outputs[i], outputs[i] = stored(own.outputs[i], outputs[i], type));
  }
  if (on_node) on_node(node, call.inputs, outputs);
  return outputs;
}

void Simulation::step(Frame& frame, int node) const {
  if (std::optional<OnnxValues> inputs = inputs_of(frame, node)) {
    OnnxValues outputs = compute(node, std::move(*inputs));
    for (size_t i = 0; const int value : net_.node(node).outputs) {
      if (value >= 0) frame[value] = std::move(outputs[i]);
      ++i;
    }
  }
  for (const int value : net_.last_reads[node]) frame.erase(value);
}

ModelOutputs Simulation::run(const OnnxValues& batch) const {
  Frame frame = start(batch);
  for (int node = 0; node < net_.node_count(); ++node) step(frame, node);
  ModelOutputs outputs;
  for (const int value : net_.graph.outputs) {
    std::vector<float>& all = outputs.emplace_back();
    for (const OnnxValue& item : tensors_of(value_in(frame, value)))
      std::ranges::copy(item.reals(), std::back_inserter(all));
  }
  return outputs;
}

double Simulation::error_on(const OnnxValues& batch, const ModelOutputs& exact) const try {
  return error_between(run(batch), exact);
} catch (const InvalidInput&) {
  return INFINITY;
}

}  // namespace mezzo
