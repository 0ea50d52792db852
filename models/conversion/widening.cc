#include "mezzo/models/conversion/widening.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "mezzo/framework/numerics/search.h"
#include "mezzo/models/conversion/costs.h"

namespace mezzo {

namespace {

using Nodes = std::vector<int>;

class Widener {
 public:
  Widener(const PrecisionPlan& plan, const OnnxValues& batch, const std::vector<NodeCost>& costs, const Nodes& cheap)
      : plan_(plan), batch_(batch), costs_(costs), exact_(Simulation(plan.net).run(batch)) {
    with_all_cheap = measured(rounding_with(cheap, {}));
    const double factor = std::min(with_all_cheap / estimated(rounding_with(cheap, {})),
                                   measured(plan.rounding) / estimated(plan.rounding));
    factor_ = std::isfinite(factor) ? factor : 0;
  }

  // One batch's error swings with every change of the roundings, and the search would pick the lucky ones. So the
  // nodes' own costs must agree.
  double error_with(const Nodes& some, const Nodes& others) const {
    const Rounding rounding = rounding_with(some, others);
    return std::max(measured(rounding), factor_ > 0 ? factor_ * estimated(rounding) : 0);
  }

  // The candidates are in the order of their promise. It takes the first few that do, and then as many out as it has
  // runs for.
  Nodes fewest_of(Nodes candidates, const Nodes& others, double aim, int runs) const {
    const auto falls_short = [&](int64_t count) {
      return error_with({candidates.begin(), candidates.begin() + count}, others) > aim;
    };
    const auto counts = std::views::iota(int64_t{0}, std::ssize(candidates));
    candidates.resize(std::ranges::partition_point(counts, falls_short) - counts.begin());
    return fewest(candidates, [&](const Nodes& rest) { return runs-- > 0 && error_with(rest, others) <= aim; });
  }

  double with_all_cheap;

 private:
  Rounding rounding_with(const Nodes& some, const Nodes& others) const {
    Rounding rounding = plan_.rounding;
    for (const Nodes* nodes : {&some, &others}) {
      for (const int node : *nodes) rounding.types[node] = DType::kFloat32;
    }
    return rounding;
  }

  double measured(const Rounding& rounding) const { return Simulation(plan_.net, rounding).error_on(batch_, exact_); }

  double estimated(const Rounding& rounding) const {
    double squares = 0;
    for (int node = 0; node < plan_.net.node_count(); ++node)
      squares += rounding.is_narrow(node) ? std::pow(costs_[node].cost, 2) : 0;
    return std::sqrt(squares);
  }

  const PrecisionPlan& plan_;
  const OnnxValues& batch_;
  const std::vector<NodeCost>& costs_;
  ModelOutputs exact_;
  double factor_ = 0;  // that brings the estimate down to what was measured
};

}  // namespace

void widen_for_accuracy(PrecisionPlan& plan, const OnnxValues& batch, double tolerance) {
  const std::vector<NodeCost> costs = costs_of(plan.net, plan.rounding, batch);
  const std::vector<double>& multiplications = plan.ranges.multiplications;
  Nodes cheap;
  Nodes matmuls;
  for (int node = 0; node < plan.net.node_count(); ++node) {
    if (plan.rounding.is_narrow(node)) (multiplications[node] > 0 ? matmuls : cheap).push_back(node);
  }
  // The squares of errors add up.
  std::ranges::stable_sort(cheap, std::greater(), [&](int node) { return costs[node].cost; });
  std::ranges::stable_sort(matmuls, std::greater(),
                           [&](int node) { return std::pow(costs[node].cost, 2) / multiplications[node]; });

  const Widener widener(plan, batch, costs, cheap);
  const int runs = plan.ranges.runs_within(4e11);
  const double aim = kAimOfMatmuls * tolerance;
  const double with_all_cheap = widener.with_all_cheap;
  matmuls = with_all_cheap <= aim ? Nodes() : widener.fewest_of(matmuls, cheap, aim, runs);
  // Cheap nodes that gain little are not worth their casts.
  constexpr double kSlack = 1.15;
  const double best = matmuls.empty() ? with_all_cheap : widener.error_with(matmuls, cheap);
  const double cheap_aim = std::clamp(kSlack * best, kAimOfCheapNodes * tolerance, 1.05 * aim);
  Nodes chosen = widener.fewest_of(cheap, matmuls, cheap_aim, runs);
  chosen.insert(chosen.end(), matmuls.begin(), matmuls.end());
  for (const int node : chosen)
    plan.widen(node, fmt::format("its rounding costs {:.2g} at the outputs", costs[node].cost));
}

}  // namespace mezzo
