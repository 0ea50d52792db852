#include "mezzo/models/conversion/widening.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "mezzo/framework/numerics/search.h"
#include "mezzo/models/conversion/costs.h"

namespace mezzo {

namespace {

using Nodes = std::vector<int>;

// The search is limited by work and not by time, so that it gives the same file on any machine.
int runs_allowed(const PrecisionPlan& plan, size_t batches) {
  constexpr double kWork = 1e12;  // in multiplications
  constexpr double kWorkOfAnElement = 30;
  double of_all = std::reduce(plan.ranges.multiplications.begin(), plan.ranges.multiplications.end());
  double of_weights = 1;
  for (int value = 0; value < plan.net.value_count(); ++value)
    (plan.net.varies[value] ? of_all : of_weights) += kWorkOfAnElement * plan.ranges.magnitudes[value].count;
  return static_cast<int>(std::min(kWork / (of_all / static_cast<double>(batches) + of_weights), 300.0));
}

class Widener {
 public:
  Widener(const PrecisionPlan& plan, const OnnxValues& batch) : plan_(plan), batch_(batch), exact_(Simulation(plan.net).run(batch)) {}

  double error_with(const Nodes& some, const Nodes& others = {}) const {
    Rounding rounding = plan_.rounding;
    for (const Nodes* nodes : {&some, &others}) {
      for (const int node : *nodes) rounding.types[node] = DType::kFloat32;
    }
    return Simulation(plan_.net, rounding).error_on(batch_, exact_);
  }

  // The candidates are in the order of their promise. It takes the first few that do, and then as many out as it has
  // runs for.
  Nodes fewest_of(Nodes candidates, const Nodes& others, double aim, int runs) const {
    const auto falls_short = [&](int64_t count) { return error_with({candidates.begin(), candidates.begin() + count}, others) > aim; };
    const auto counts = std::views::iota(int64_t{0}, std::ssize(candidates));
    candidates.resize(std::ranges::partition_point(counts, falls_short) - counts.begin());
    return fewest(candidates, [&](const Nodes& rest) { return runs-- > 0 && error_with(rest, others) <= aim; });
  }

 private:
  const PrecisionPlan& plan_;
  const OnnxValues& batch_;
  ModelOutputs exact_;
};

}  // namespace

void widen_for_accuracy(PrecisionPlan& plan, const OnnxValues& batch, double tolerance, size_t batches) {
  const std::vector<NodeCost> costs = costs_of(plan.net, plan.rounding, batch);
  const std::vector<double>& multiplications = plan.ranges.multiplications;
  Nodes cheap;
  Nodes matmuls;
  for (int node = 0; node < plan.net.node_count(); ++node) {
    if (plan.rounding.is_narrow(node)) (multiplications[node] > 0 ? matmuls : cheap).push_back(node);
  }
  // The squares of errors add up.
  std::ranges::stable_sort(cheap, std::greater(), [&](int node) { return costs[node].cost; });
  std::ranges::stable_sort(matmuls, std::greater(), [&](int node) { return std::pow(costs[node].cost, 2) / multiplications[node]; });

  const Widener widener(plan, batch);
  const int runs = runs_allowed(plan, batches) / 2;
  const double aim = kAimOfMatmuls * tolerance;
  const double with_all_cheap = widener.error_with(cheap);
  matmuls = with_all_cheap <= aim ? Nodes() : widener.fewest_of(matmuls, cheap, aim, runs);
  // Cheap nodes that gain little are not worth their casts.
  constexpr double kSlack = 1.15;
  const double best = matmuls.empty() ? with_all_cheap : widener.error_with(matmuls, cheap);
  const double cheap_aim = std::clamp(kSlack * best, kAimOfCheapNodes * tolerance, 1.05 * aim);
  Nodes chosen = widener.fewest_of(cheap, matmuls, cheap_aim, runs);
  chosen.insert(chosen.end(), matmuls.begin(), matmuls.end());
  for (const int node : chosen) plan.widen(node, fmt::format("its rounding costs {:.2g} at the outputs", costs[node].cost));
}

}  // namespace mezzo
