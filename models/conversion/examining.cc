#include "mezzo/models/conversion/conversion.h"

#include <algorithm>
#include <numeric>

#include "mezzo/framework/tensor/elements.h"
#include "mezzo/models/conversion/costs.h"
#include "mezzo/models/conversion/hazards.h"
#include "mezzo/models/conversion/inputs.h"

namespace mezzo {

namespace {

// As a plain converter leaves it. Runtimes fold what is constant, so that stays FP32.
Rounding all_narrow(const InferenceGraph& net, DType half) {
  Rounding rounding(net);
  for (int node = 0; node < net.node_count(); ++node) {
    const OnnxNode& own = net.node(node);
    if ((own.dependence == Dependence::kData || (own.dependence == Dependence::kWeights && traits_of(own).is_low())) &&
        may_have_type(own, half))
      rounding.types[node] = half;
  }
  return rounding;
}

class Examiner {
 public:
  Examiner(const InferenceGraph& net, const ConversionOptions& options)
      : net_(net),
        rounding_(Rounding::as_written(net)),
        ranges_(net),
        histograms_(net.value_count()),
        format_(options.precision) {
    report_.options = options;
    const auto narrow = std::ranges::find_if(rounding_.types, is_half);
    report_.is_as_written = narrow != rounding_.types.end();
    if (report_.is_as_written)
      report_.options.precision = *narrow == DType::kFloat16 ? Precision::kFp16 : Precision::kBf16;
    if (!report_.is_as_written) rounding_ = all_narrow(net, format_.dtype);
    format_ = HalfFormat(report_.options.precision);
  }

  OnnxNumerics examine(const OnnxInputs& inputs) {
    size_t worst = 0;
    for (size_t batch = 0; batch < inputs.count; ++batch) {
      const double error = run(read_batch(net_, inputs, batch));
      if (error > report_.error) report_.error = error, worst = batch;
    }
    masks_ = find_masks(net_, ranges_);
    const OnnxValues batch = read_batch(net_, inputs, worst);
    costs_ = costs_of(net_, rounding_, batch);
    measure_largest_costs(batch);
    const int not_finite = std::isinf(report_.error) ? first_not_finite() : -1;
    for (int node = 0; node < net_.node_count(); ++node) {
      const std::vector results = net_.results_of(node);
      if (results.empty() || !ranges_.has_run[node] ||
          (!net_.is_data(results[0]) && node != not_finite && risk_of(node).empty()))
        continue;
      if (node == not_finite) report_.first_not_finite = report_.nodes.size();
      if (report_.first_overflow == OnnxNumerics::kNone && !overflow_of(node).empty())
        report_.first_overflow = report_.nodes.size();
      NodeNumerics& row = report_.nodes.emplace_back(net_.name_of(node), rounding_.types[node], Histogram(),
                                                     costs_[node].error, costs_[node].cost, risk_of(node));
      for (const int value : results) row.histogram.include(histograms_[value]);
      if (node == not_finite && overflow_of(node).empty()) row.risk = describe_not_finite(node);
    }
    return report_;
  }

 private:
  double run(const OnnxValues& batch) {
    Simulation exact(net_);
    ranges_.watch(exact);
    exact.on_value = [&, count = exact.on_value](int value, const Tensor& tensor) {
      if (net_.varies[value] || histograms_[value].count == 0) histograms_[value].include(histogram_of(tensor));
      count(value, tensor);
    };
    const ModelOutputs outputs = exact.run(batch);
    fails_in_fp32_ = fails_in_fp32_ || error_between(outputs, outputs) != 0;
    Simulation narrow(net_, rounding_);
    narrow.on_value = [&](int value, const Tensor& tensor) {
      if (are_finite({tensor.data<const float>(), static_cast<size_t>(tensor.numel())})) return;
      gives_nan_[value] = gives_nan_[value] || histogram_of(tensor).nans > 0;
    };
    return narrow.error_on(batch, outputs);
  }

  // A mask may be infinite, and a value that is so in FP32 is no fault of the precision.
  int first_not_finite() const {
    for (int node = 0; node < net_.node_count(); ++node) {
      for (const int value : net_.results_of(node)) {
        const auto found = gives_nan_.find(value);
        const bool is_new =
            found != gives_nan_.end() &&
            (found->second ? histograms_[value].nans == 0 : histograms_[value].infinities == 0 && !masks_[value]);
        if (fails_in_fp32_ ? histograms_[value].nans > 0 : is_new) return node;
      }
    }
    return -1;
  }

  std::string describe_not_finite(int node) const {
    if (fails_in_fp32_) return "gives NaN in FP32 too";
    const bool takes_mask = std::ranges::any_of(net_.operands_of(node), [&](int value) { return masks_[value]; });
    return takes_mask ? "gives NaN of a mask that is -inf" : "gives inf or NaN";
  }

  // An estimate is poor where the error is large, and says nothing of an overflow that a later node hides.
  void measure_largest_costs(const OnnxValues& batch) {
    std::vector<int> suspects;
    for (int node = 0; node < net_.node_count(); ++node) {
      if (only_repeats(node)) costs_[node] = {};
      if (costs_[node].error > kLargeError || costs_[node].cost > kLargeCost * report_.options.tolerance)
        suspects.push_back(node);
    }
    std::ranges::stable_sort(suspects, std::greater(), [&](int node) { return costs_[node].cost; });
    const ModelOutputs exact = suspects.empty() ? ModelOutputs() : Simulation(net_).run(batch);
    for (int runs = std::max(ranges_.runs_within(5e11), 6); const int node : suspects) {
      Rounding alone(net_);
      alone.types[node] = rounding_.types[node];
      double& cost = costs_[node].cost;
      cost = runs-- > 0 ? Simulation(net_, alone).error_on(batch, exact) : std::isinf(cost) ? NAN : cost;
    }
  }

  bool only_repeats(int node) const {
    const std::vector operands = net_.operands_of(node);
    return traits_of(net_.node(node)).is_view && !operands.empty() &&
           std::ranges::all_of(operands, [&](int value) { return rounding_.is_narrow(net_.makers[value]); });
  }

  // Empty if there is none.
  std::string overflow_of(int node) const {
    if (!rounding_.is_narrow(node)) return "";
    // A value rounds to infinity only from half a step above the largest one.
    const auto overflows = [&](int value) {
      return !masks_[value] && ranges_.magnitudes[value].largest >= format_.largest * (1 + 0x1p-12);
    };
    if (std::ranges::any_of(net_.results_of(node), overflows)) return "overflows";
    // A limit that becomes infinite limits nothing.
    const std::string& op = net_.node(node).op;
    const bool takes_limits =
        op == "Clip" || op == "Min" || op == "Max" || op == "Where" || net_.results_of(node).empty();
    for (const int value : net_.operands_of(node)) {
      if (overflows(value) && !rounding_.is_as_written && (net_.is_data(value) || !takes_limits))
        return net_.is_data(value) ? "overflows in its input" : "overflows in its weight";
    }
    return "";
  }

  std::string risk_of(int node) const {
    if (!rounding_.is_narrow(node) || only_repeats(node)) return "";
    if (std::string overflow = overflow_of(node); !overflow.empty()) return overflow;
    const auto& [error, cost] = costs_[node];
    const bool is_costly = !(cost <= kLargeCost * report_.options.tolerance);
    if (lost_epsilon(net_, node, rounding_.exponents, format_)) return "loses its epsilon";
    const auto is_tiny = [&](int value) {
      const Histogram& histogram = histograms_[value];
      const Magnitudes& magnitudes = ranges_.magnitudes[value];
      return (format_.dtype == DType::kFloat16 && histogram.share(histogram.flushed) > kLargeError) ||
             (magnitudes.largest > 0 && magnitudes.root_mean_square() < format_.smallest_normal);
    };
    if ((is_costly || error > kLargeError) &&
        (std::ranges::any_of(net_.results_of(node), is_tiny) || std::ranges::any_of(net_.operands_of(node), is_tiny)))
      return "flushes to zero";
    if (is_costly) return "loses accuracy";
    const auto lacks_room = [&](int value) {
      return !masks_[value] && ranges_.magnitudes[value].largest > format_.limit();
    };
    return std::ranges::any_of(net_.results_of(node), lacks_room) ? "near overflow" : "";
  }

  static constexpr double kLargeError = 0.01;
  static constexpr double kLargeCost = 0.25;  // of the tolerance

  const InferenceGraph& net_;
  Rounding rounding_;
  Ranges ranges_;
  std::vector<Histogram> histograms_;
  HalfFormat format_;
  OnnxNumerics report_;
  std::map<int, bool> gives_nan_;  // for each value that was not finite in 16 bits
  bool fails_in_fp32_ = false;
  std::vector<bool> masks_;
  std::vector<NodeCost> costs_;
};

}  // namespace

OnnxNumerics measure_numerics(const std::filesystem::path& model, const OnnxInputs& inputs,
                              const ConversionOptions& options) {
  check_request(inputs, options);
  const SimulationScope scope;
  OnnxSource source = OnnxSource::read(model);
  const auto net = naming_file(model.string(), [&] { return std::make_unique<InferenceGraph>(std::move(source)); });
  return Examiner(*net, options).examine(inputs);
}

std::string OnnxNumerics::verdict() const {
  const std::string outputs =
      std::isinf(error)
          ? "the outputs are not finite"
          : fmt::format("the outputs are off by {:.2g}, and the tolerance is {:.2g}", error, options.tolerance);
  std::string text = fmt::format("{} in {} on these inputs: {}.", is_safe() ? "Safe" : "Not safe",
                                 name_of(options.precision), outputs);
  const auto costliest = std::ranges::max_element(
      nodes, {}, [](const NodeNumerics& node) { return node.risk.empty() || std::isnan(node.cost) ? 0 : node.cost; });
  if (first_not_finite < first_overflow) {
    text += fmt::format(" The first fault is that {} {}.", nodes[first_not_finite].description(),
                        nodes[first_not_finite].risk);
  }
  if (first_overflow != kNone) {
    const NodeNumerics& node = nodes[first_overflow];
    text += fmt::format(
        " The first node that overflows is {}{}.", node.description(),
        node.risk == "overflows" ? fmt::format(", which reaches {:.3g}", node.histogram.largest) : ": it " + node.risk);
  } else if (!is_safe() && costliest != nodes.end() && !costliest->risk.empty() &&
             std::cmp_not_equal(costliest - nodes.begin(), first_not_finite)) {
    text += fmt::format(" The costliest node is {}, which {}.", costliest->description(), costliest->risk);
  }
  return text;
}

}  // namespace mezzo
