#include "mezzo/models/conversion/hazards.h"

#include <algorithm>

namespace mezzo {

std::vector<bool> find_masks(const InferenceGraph& net, const Ranges& ranges) {
  const auto carries = [&](int node) {
    const OnnxNode& own = net.node(node);
    return traits_of(own).scaling == Scaling::kSame || own.op == "Mul" || own.op == "Div" || own.op == "If";
  };
  const double huge = HalfFormat(Precision::kFp16).limit();
  std::vector<bool> from_huge(net.value_count());
  for (int value = 0; value < net.value_count(); ++value)
    from_huge[value] = (!net.is_data(value) || net.makers[value] < 0) && ranges.magnitudes[value].largest > huge;
  for (int node = 0; node < net.node_count(); ++node) {
    if (!carries(node) || std::ranges::none_of(net.operands_of(node), [&](int value) { return from_huge[value]; }))
      continue;
    for (const int value : net.results_of(node)) from_huge[value] = true;
  }
  std::vector<bool> masks(net.value_count());
  for (int node = net.node_count() - 1; node >= 0; --node) {
    const OnnxNode& own = net.node(node);
    if (own.op == "Attention" && net.is_operand(node, 3)) masks[own.inputs[3]] = from_huge[own.inputs[3]];
    if (own.op != "Softmax" &&
        !(carries(node) && std::ranges::any_of(net.results_of(node), [&](int value) { return masks[value]; })))
      continue;
    for (const int value : net.operands_of(node)) masks[value] = from_huge[value];
  }
  return masks;
}

std::optional<double> lost_epsilon(const InferenceGraph& net, int node, const std::vector<int>& exponents,
                                   const HalfFormat& format) {
  const OnnxNode& own = net.node(node);
  // Below this, it keeps fewer than five bits.
  const auto is_lost = [&](double epsilon, int value) {
    return epsilon > 0 && std::ldexp(epsilon, exponents[value]) < format.smallest_normal / 64;
  };
  if (own.op == "BatchNormalization" && net.is_operand(node, 4) && net.is_constant(own.inputs[4]) &&
      net.graph.fixed[own.inputs[4]].numel() > 0) {
    const double epsilon = own.attribute("epsilon") != nullptr ? own.attribute("epsilon")->real() : 1e-5;
    if (is_lost(std::ranges::min(net.graph.fixed[own.inputs[4]].reals()) + epsilon, own.inputs[4])) return epsilon;
  }
  if (own.op != "Add" && own.op != "Max" && own.op != "Clip") return std::nullopt;
  for (const int value : net.operands_of(node)) {
    if (const double number = net.graph.fixed[value].number().value_or(0); is_lost(number, value)) return number;
  }
  return std::nullopt;
}

}  // namespace mezzo
