#include "mezzo/models/conversion/conversion.h"

#include <algorithm>

#include "mezzo/models/conversion/inputs.h"
#include "mezzo/models/conversion/opset.h"
#include "mezzo/models/conversion/rescaling.h"
#include "mezzo/models/conversion/widening.h"
#include "mezzo/models/conversion/writing.h"

namespace mezzo {

namespace {

Ranges ranges_on(const InferenceGraph& net, const OnnxInputs& inputs) {
  Ranges ranges(net);
  Simulation exact(net);
  ranges.watch(exact);
  for (size_t batch = 0; batch < inputs.count; ++batch) {
    const ModelOutputs outputs = exact.run(read_batch(net, inputs, batch));
    require<Inaccurate>(error_between(outputs, outputs) == 0,
                        "{} gives NaN on these inputs even in FP32; `mezzo numerics` shows where", net.source.name);
  }
  return ranges;
}

// For each batch. It reads the written graph anew, so it trusts neither the plan nor the writer.
std::vector<double> errors_of_file(const PrecisionPlan& plan, const OnnxInputs& inputs) {
  const InferenceGraph written({mixed_precision_model(plan), plan.net.source.name});
  const Simulation mixed(written, Rounding::as_written(written));
  std::vector<double> errors;
  for (size_t batch = 0; batch < inputs.count; ++batch) {
    const OnnxValues values = read_batch(plan.net, inputs, batch);
    errors.push_back(mixed.error_on(values, Simulation(plan.net).run(values)));
  }
  return errors;
}

// The search starts on the worst batch among the first three quarters. It takes up another only if that comes close to
// the tolerance.
Conversion search_and_verify(PrecisionPlan& plan, const OnnxInputs& inputs, double tolerance) {
  constexpr int kMostSearches = 4;
  constexpr double kClose = 0.9;
  const size_t first_held_back = inputs.count - (inputs.count > 1 ? std::max<size_t>(inputs.count / 4, 1) : 0);
  std::vector<double> errors = errors_of_file(plan, inputs);
  std::set<size_t> searched;
  for (int search = 0; search < kMostSearches; ++search) {
    const auto worst = std::max_element(
        errors.begin(), search == 0 ? errors.begin() + static_cast<int64_t>(first_held_back) : errors.end());
    const size_t batch = worst - errors.begin();
    if (*worst <= (search == 0 ? kAimOfCheapNodes : kClose) * tolerance) continue;
    searched.insert(batch);
    widen_for_accuracy(plan, read_batch(plan.net, inputs, batch), tolerance);
    errors = errors_of_file(plan, inputs);
  }
  Conversion conversion{plan.narrow_share(), std::ranges::max(errors)};
  for (size_t batch = first_held_back; batch < inputs.count; ++batch) {
    if (!searched.contains(batch))
      conversion.held_back_error = std::max(conversion.held_back_error.value_or(0), errors[batch]);
  }
  return conversion;
}

std::vector<OnnxChange> changes_of(const InferenceGraph& net, const std::map<int, std::string>& reasons) {
  std::vector<OnnxChange> changes;
  for (const auto& [node, reason] : reasons) {
    if (!net.node(node).op.starts_with("Cast"))
      changes.push_back({net.name_of(node), reason});  // the file gets casts of its own
  }
  return changes;
}

}  // namespace

Conversion convert_onnx(const std::filesystem::path& model, const OnnxInputs& inputs, const std::filesystem::path& out,
                        const ConversionOptions& options) {
  check_request(inputs, options);
  return convert_source(OnnxSource::read(model), inputs, out, options);
}

Conversion convert_source(OnnxSource source, const OnnxInputs& inputs, const std::filesystem::path& out,
                          const ConversionOptions& options) {
  check_request(inputs, options);
  const SimulationScope scope;
  const std::string name = source.name;
  const auto net = naming_file(name, [&] {
    if (options.precision == Precision::kBf16) raise_opset_for_bf16(source.model);
    return std::make_unique<InferenceGraph>(std::move(source));
  });
  const OnnxInputs batches = in_two_or_more(*net, inputs);
  const Ranges ranges = ranges_on(*net, batches);
  PrecisionPlan plan(*net, ranges, HalfFormat(options.precision));
  const std::vector<DType> by_table = plan.rounding.types;
  rescale(plan);
  plan.widen_for_range();
  Conversion conversion = search_and_verify(plan, batches, options.tolerance);
  const bool is_all_wide =
      conversion.share == 0 || (plan.rounding.types == Rounding(*net).types && plan.rounding.types != by_table);
  require<Inaccurate>(
      conversion.error <= options.tolerance && !is_all_wide,
      "{} cannot keep to an error of {:.3g} in {}{}, so nothing was written; `mezzo numerics` shows what each node "
      "costs",
      name, options.tolerance, name_of(options.precision),
      is_all_wide ? " unless all its arithmetic stays FP32" : fmt::format(": it gets to {:.3g}", conversion.error));
  conversion.rescaled = changes_of(*net, plan.rescaled);
  conversion.widened = changes_of(*net, plan.widened);
  conversion.mended = changes_of(*net, plan.mended);
  write_onnx(mixed_precision_model(plan), out);
  return conversion;
}

}  // namespace mezzo
