#include "mezzo/models/conversion/plan.h"

#include <algorithm>

#include "mezzo/models/conversion/hazards.h"

namespace mezzo {

namespace {

// An op that follows its inputs takes the last of these that one of them has.
enum class Width : uint8_t {
  kGiven,  // FP32 until it meets a 16-bit value: the inputs, the constants, and what is computed from those alone
  kNarrow,
  kWide,
};

bool is_embedding(const InferenceGraph& net, const OnnxNode& node) {
  const int table = node.inputs.empty() ? -1 : node.inputs[0];
  return node.op == "Gather" && net.is_float(table) && net.is_constant(table) && net.graph.fixed[table].rank() == 2 &&
         node.dependence >= Dependence::kWeights;
}

}  // namespace

PrecisionPlan::PrecisionPlan(const InferenceGraph& of_net, const Ranges& of_ranges, const HalfFormat& of_format)
    : net(of_net), ranges(of_ranges), format(of_format), rounding(net), masks(find_masks(net, ranges)) {
  std::vector widths(net.value_count(), Width::kGiven);
  for (int node = 0; node < net.node_count(); ++node) {
    const OnnxNode& own = net.node(node);
    const std::vector results = net.results_of(node);
    Width width = Width::kGiven;
    for (const int value : net.operands_of(node)) width = std::max(width, widths[value]);
    if (ranges.sums[node] || is_embedding(net, own)) width = Width::kNarrow;
    if (width == Width::kNarrow && std::ranges::any_of(results, [&](int value) { return masks[value]; })) {
      width = Width::kWide;
      mended[node] = "it applies a huge mask, which stays FP32 up to the softmax";
    }
    if (width == Width::kNarrow && traits_of(own).is_forced_wide()) width = Width::kWide;
    for (const int value : results) widths[value] = width;
    if (width != Width::kNarrow || !ranges.has_run[node] || !may_have_type(own, format.dtype)) continue;
    rounding.types[node] = format.dtype;
    if (own.op != "Attention" || !net.is_operand(node, 3) || !masks[own.inputs[3]]) continue;
    rounding.mask_floors[node] = format.mask;
    mended[node] = fmt::format("its mask is raised to {}", format.mask);
  }
}

bool PrecisionPlan::is_stored_narrow(int value) const {
  return rounding.is_narrow(net.makers[value]) ||
         std::ranges::any_of(net.readers[value], [&](const InferenceGraph::Use& use) {
           return rounding.is_narrow(use.node) && net.is_operand(use.node, use.input);
         });
}

double PrecisionPlan::narrow_share() const {
  double all = 0;
  double narrow = 0;
  for (int node = 0; node < net.node_count(); ++node) {
    all += ranges.multiplications[node];
    narrow += rounding.is_narrow(node) ? ranges.multiplications[node] : 0;
  }
  return all > 0 ? 100 * (narrow / all) : 100;
}

void PrecisionPlan::widen(int node, std::string reason) {
  if (!rounding.is_narrow(node)) return;
  rounding.types[node] = DType::kFloat32;
  mended.erase(node);
  widened[node] = std::move(reason);
}

// The result may be as small as the epsilon, up to the node that divides by it or takes its logarithm.
void PrecisionPlan::widen_from_epsilon(int node, double epsilon) {
  widen(node, fmt::format("its epsilon of {:.2g} would flush", epsilon));
  if (net.node(node).op == "BatchNormalization") return;
  std::set<int> seen;
  for (std::vector open = net.results_of(node); !open.empty();) {
    const int value = open.back();
    open.pop_back();
    for (const auto& [reader, input] : net.readers[value]) {
      const OpTraits& traits = traits_of(net.node(reader));
      if (traits.is_low() || !seen.insert(reader).second) continue;
      widen(reader, fmt::format("the epsilon of {:?} would flush in its input", net.node_names[node]));
      if (traits.is_view || traits.scaling == Scaling::kPower)
        std::ranges::copy(net.results_of(reader), std::back_inserter(open));
    }
  }
}

void PrecisionPlan::widen_for_range() {
  for (int node = 0; node < net.node_count(); ++node) {
    const auto check = [&](int value, std::string_view what) {
      if (!fits(value))
        widen(node, fmt::format("its {} {:.3g}", what,
                                std::ldexp(ranges.magnitudes[value].largest, rounding.exponents[value])));
    };
    for (const int value : net.results_of(node))
      check(value, value == net.scores[node] ? "scores reach" : "result reaches");
    for (const int value : net.operands_of(node)) {
      if (!masks[value] || std::isinf(rounding.mask_floors[node]))
        check(value, net.is_data(value) ? "input reaches" : "weight reaches");
    }
    if (const std::optional epsilon = lost_epsilon(net, node, rounding.exponents, format))
      widen_from_epsilon(node, *epsilon);
  }
}

}  // namespace mezzo
