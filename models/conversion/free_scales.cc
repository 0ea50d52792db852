#include "mezzo/models/conversion/free_scales.h"

#include <algorithm>

namespace mezzo {

namespace {

// Linear equations in the values' exponents, solved as they come by sparse Gaussian elimination.
class ExponentSystem {
 public:
  using Terms = std::map<int, double>;

  explicit ExponentSystem(const InferenceGraph& net) : rows_(net.value_count()), columns_(net.value_count()) {
    for (int value = 0; value < net.value_count(); ++value) {
      if (net.is_float(value)) add(value, value, 1);
      moves_data_.push_back(net.is_data(value));
    }
  }

  // Values that are left out, or are no floats, count as 0.
  void require_zero(const std::vector<std::pair<int, double>>& sum) {
    Terms terms;
    for (const auto& [value, factor] : sum) {
      if (value < 0) continue;
      for (const auto& [unknown, own] : rows_[value]) terms[unknown] += factor * own;
    }
    std::erase_if(terms, [](const auto& term) { return std::abs(term.second) < kTiny; });
    if (terms.empty()) return;
    // A weight gives way first, and else the unknown that the fewest values follow.
    const auto [pivot, factor] = *std::ranges::min_element(terms, {}, [&](const auto& term) {
      return std::tuple(bool{moves_data_[term.first]}, columns_[term.first].size(), -term.first);
    });
    for (const auto& [value, own] : Terms(columns_[pivot])) {
      for (const auto& [unknown, other] : terms) add(value, unknown, -own * other / factor);
    }
    for (const auto& [unknown, other] : terms) moves_data_[unknown] = moves_data_[unknown] || moves_data_[pivot];
  }

  // For each unknown that is left, the values that follow it.
  const std::vector<Terms>& columns() const { return columns_; }

 private:
  static constexpr double kTiny = 1e-9;

  void add(int value, int unknown, double amount) {
    columns_[unknown][value] = rows_[value][unknown] += amount;
    if (std::abs(rows_[value][unknown]) < kTiny) rows_[value].erase(unknown), columns_[unknown].erase(value);
  }

  std::vector<Terms> rows_;
  std::vector<Terms> columns_;
  std::vector<bool> moves_data_;
};

// 0 if it is no fixed multiple of a half.
double power_of(const InferenceGraph& net, const OnnxNode& node) {
  if (node.op != "Pow") return node.op == "Sqrt" ? 0.5 : node.op == "Reciprocal" ? -1 : 2;
  const double power =
      node.inputs.size() == 2 && node.inputs[1] >= 0 ? net.graph.fixed[node.inputs[1]].number().value_or(0) : 0;
  return std::abs(power) <= 4 && std::round(2 * power) == 2 * power ? power : 0;
}

Scaling scaling_of(const InferenceGraph& net, const OnnxNode& node) {
  const Scaling scaling = traits_of(node).scaling;
  // Older opsets have numbers in attributes, and a scatter may multiply.
  const bool has_fixed_number =
      std::ranges::any_of(std::array{"min", "max", "value", "reduction", "extrapolation_value"}, [&](const char* name) {
        const onnx::Attribute* given = node.attribute(name);
        return given != nullptr && (given->real() != 0 || given->text() == "mul");
      });
  const bool has_more_results =
      std::any_of(node.outputs.begin() + 1, node.outputs.end(), [&](int value) { return net.is_float(value); });
  const bool changes_kind = node.op.starts_with("Cast") &&
                            (node.inputs.empty() || !net.is_float(node.inputs[0]) || !net.is_float(node.outputs[0]));
  return has_fixed_number || changes_kind || (has_more_results && scaling != Scaling::kSame) ||
                 (scaling == Scaling::kPower && power_of(net, node) == 0)
             ? Scaling::kNone
             : scaling;
}

void add_equations(const InferenceGraph& net, int place, ExponentSystem& system) {
  const OnnxNode& node = net.node(place);
  const auto in = [&](size_t input) { return net.is_operand(place, input) ? node.inputs[input] : -1; };
  const auto pin = [&](int value) { system.require_zero({{value, 1}}); };
  // It holds only where the first exists.
  const auto follows = [&](int value, int other, double times = 1) {
    if (value >= 0) system.require_zero({{value, 1}, {other, -times}});
  };
  const int out = node.outputs[0];
  std::vector all = net.operands_of(place);
  std::ranges::copy(net.results_of(place), std::back_inserter(all));
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (!net.is_operand(place, i) && node.reads_elements_of(i)) pin(node.inputs[i]);
  }
  switch (scaling_of(net, node)) {
    case Scaling::kNone:
      return std::ranges::for_each(all, pin), void();
    case Scaling::kSame:
      for (const int value : all) follows(value, all.front());
      return;
    case Scaling::kProduct: {
      std::vector<std::pair<int, double>> sum = {{out, -1}};
      for (size_t i = 0; i < (node.op == "Einsum" ? node.inputs.size() : 2); ++i) sum.emplace_back(in(i), 1);
      system.require_zero(sum);
      return follows(node.op == "Einsum" ? -1 : in(2), out);
    }
    case Scaling::kQuotient:
      return system.require_zero({{in(0), 1}, {in(1), -1}, {out, -1}});
    case Scaling::kPower:
      return pin(in(1)), follows(out, in(0), power_of(net, node));
    case Scaling::kBatchNorm:
      follows(in(3), in(0)), follows(in(4), in(0), 2);
      [[fallthrough]];
    case Scaling::kNorm:
      return follows(out, in(1)), follows(in(2), out);
    case Scaling::kAttention:
      follows(in(0), in(1), -1), follows(in(2), out), follows(in(4), in(1)), follows(in(5), in(2));
      return pin(in(3)), pin(net.scores[place]);
  }
}

// Empty if no small multiple of it has whole numbers.
FreeScale in_whole_numbers(const ExponentSystem::Terms& column) {
  constexpr int kLargestMultiple = 8;
  for (int multiple = 1; multiple <= kLargestMultiple; ++multiple) {
    FreeScale scale;
    for (const auto& [value, factor] : column) {
      const double exponent = factor * multiple;
      if (std::abs(exponent - std::round(exponent)) < 1e-6 && std::abs(exponent) < 64)
        scale.emplace_back(value, static_cast<int>(std::lround(exponent)));
    }
    if (scale.size() == column.size()) return scale;
  }
  return {};
}

}  // namespace

std::vector<FreeScale> free_scales_of(const InferenceGraph& net) {
  ExponentSystem system(net);
  for (const auto* ports : {&net.graph.inputs, &net.graph.outputs}) {
    for (const int value : *ports) system.require_zero({{value, 1}});
  }
  for (int node = 0; node < net.node_count(); ++node) add_equations(net, node, system);
  std::vector<FreeScale> scales;
  for (const ExponentSystem::Terms& column : system.columns()) {
    if (FreeScale scale = in_whole_numbers(column); !scale.empty()) scales.push_back(std::move(scale));
  }
  return scales;
}

}  // namespace mezzo
