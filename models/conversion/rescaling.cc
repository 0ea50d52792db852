#include "mezzo/models/conversion/rescaling.h"

#include <algorithm>

#include "mezzo/models/conversion/free_scales.h"

namespace mezzo {

namespace {

// The exponents that suit one value.
struct ExponentWindow {
  bool breaks(int exponent) const { return exponent < lowest || exponent > highest; }
  // Too large is far worse than too small.
  double strain(int exponent) const {
    return 1000 * std::pow(std::max(exponent - high, 0), 2) + std::pow(std::max(low - exponent, 0), 2);
  }

  // Beyond these it overflows or flushes.
  int lowest = -kFar;
  int highest = kFar;
  // Where it should come to lie, if it moves.
  int low = -kFar;
  int high = kFar;

  static constexpr int kFar = 60;
};

// The size that each value's rounding counts against: its own, or that of a larger sum that it only goes into.
std::vector<double> sizes_that_count(const PrecisionPlan& plan) {
  const InferenceGraph& net = plan.net;
  std::vector<double> sizes(net.value_count());
  const auto settle = [&](int value) {
    double of_readers = net.readers[value].empty() ? 0 : INFINITY;
    for (const auto& [reader, input] : net.readers[value]) {
      const Scaling scaling = traits_of(net.node(reader)).scaling;
      const int result = net.node(reader).outputs[0];
      const bool is_added = scaling == Scaling::kSame || (input == 2 && scaling != Scaling::kAttention);
      const bool is_mean = scaling == Scaling::kBatchNorm && input == 3;
      of_readers = std::min(of_readers, is_mean ? plan.ranges.magnitudes[net.node(reader).inputs[0]].root_mean_square()
                                        : is_added && result >= 0 ? sizes[result]
                                                                  : 0);
    }
    sizes[value] = std::max(plan.ranges.magnitudes[value].root_mean_square(), of_readers);
  };
  for (int node = net.node_count() - 1; node >= 0; --node) std::ranges::for_each(net.results_of(node), settle);
  for (int value = 0; value < net.value_count(); ++value) {
    if (net.makers[value] < 0) settle(value);
  }
  return sizes;
}

std::vector<ExponentWindow> windows_of(const PrecisionPlan& plan) {
  const std::vector<double> sizes = sizes_that_count(plan);
  const auto bits = [](double ratio) {
    return static_cast<int>(
        std::floor(std::clamp<double>(std::log2(ratio), -ExponentWindow::kFar, ExponentWindow::kFar)));
  };
  std::vector<ExponentWindow> windows(plan.net.value_count());
  for (int value = 0; value < plan.net.value_count(); ++value) {
    const double largest = plan.ranges.magnitudes[value].largest;
    ExponentWindow& window = windows[value];
    if (largest == 0 || plan.masks[value]) continue;
    const bool is_narrow = plan.is_stored_narrow(value);
    window.highest = is_narrow ? bits(plan.format.limit() / largest) : std::max(bits(1e30 / largest), 0);
    window.lowest =
        is_narrow ? -bits(sizes[value] / (2 * plan.format.smallest_normal)) : std::min(-bits(sizes[value] / 1e-30), 0);
    // Moving costs nothing, so it goes a little further.
    window.high = window.highest == 0 ? 0 : window.highest - 1;
    window.low = std::min(window.lowest > 0 ? window.lowest + 7 : std::min(window.lowest + 4, 0), window.high);
  }
  return windows;
}

class Rescaler {
 public:
  explicit Rescaler(PrecisionPlan& plan)
      : plan_(plan), exponents_(plan.rounding.exponents), windows_(windows_of(plan)) {}

  // Coordinate descent on the strain, which is convex.
  void solve(const std::vector<FreeScale>& scales) {
    constexpr int kMostSweeps = 100;
    std::vector<int> taken(scales.size());
    bool has_moved = true;
    for (int sweep = 0; sweep < kMostSweeps && std::exchange(has_moved, false); ++sweep) {
      for (size_t i = 0; i < scales.size(); ++i) {
        for (const int step : {-1, 1}) {
          for (; strain_after(scales[i], step) < strain_after(scales[i], 0); has_moved = true)
            move(scales[i], step), taken[i] += step;
        }
      }
    }
    // What has brought nothing into range is undone.
    for (size_t i = 0; i < scales.size(); ++i) {
      if (taken[i] == 0) continue;
      breaks_after(scales[i], -taken[i]) <= breaks_after(scales[i], 0) ? move(scales[i], -taken[i])
                                                                       : note_cause(scales[i]);
    }
  }

  void describe() {
    const InferenceGraph& net = plan_.net;
    for (int node = 0; node < net.node_count(); ++node) {
      const OnnxNode& own = net.node(node);
      const Scaling scaling = traits_of(own).scaling;
      if (own.dependence < Dependence::kData) continue;
      for (const int value : net.operands_of(node)) {
        if (exponents_[value] == 0) continue;
        const bool is_epsilon = net.is_data(value) && (scaling == Scaling::kNorm || scaling == Scaling::kBatchNorm) &&
                                own.op != "LpNormalization";
        if (!is_epsilon && (net.is_data(value) || plan_.ranges.magnitudes[value].largest == 0)) continue;
        const int exponent = exponents_[value] * (is_epsilon ? 2 : 1);
        const bool is_number = plan_.ranges.magnitudes[value].count == 1;
        const std::string_view what =
            is_epsilon || (is_number && own.op == "Add" && plan_.ranges.magnitudes[value].largest <= 1e-3) ? "epsilon"
            : is_number                                                                                    ? "constant"
                                                                                                           : "weight";
        plan_.rescaled.try_emplace(
            node, fmt::format("its {} is {} by {}, because {}", what, exponent < 0 ? "divided" : "multiplied",
                              std::ldexp(1.0, std::abs(exponent)), causes_[value]));
      }
    }
  }

 private:
  void move(const FreeScale& scale, int times) {
    for (const auto& [value, exponent] : scale) exponents_[value] += times * exponent;
  }

  double strain_after(const FreeScale& scale, int times) const {
    double total = 0;
    for (const auto& [value, exponent] : scale) total += windows_[value].strain(exponents_[value] + times * exponent);
    return total;
  }

  int64_t breaks_after(const FreeScale& scale, int times) const {
    return std::ranges::count_if(scale, [&](const auto& term) {
      return windows_[term.first].breaks(exponents_[term.first] + times * term.second);
    });
  }

  void note_cause(const FreeScale& scale) {
    const int worst =
        std::ranges::max(scale, {}, [&](const auto& term) { return windows_[term.first].strain(0); }).first;
    const Magnitudes& magnitudes = plan_.ranges.magnitudes[worst];
    const int maker = plan_.net.makers[worst];
    const std::string name =
        fmt::format("{:?}", maker >= 0 ? plan_.net.node_names[maker] : plan_.net.graph.names[worst]);
    const std::string cause = windows_[worst].highest < 0 ? fmt::format("{} reaches {:.3g}", name, magnitudes.largest)
                              : windows_[worst].lowest > 0
                                  ? fmt::format("{} is only about {:.2g}", name, magnitudes.root_mean_square())
                                  : "it makes up for another weight";
    for (const auto& [value, exponent] : scale) causes_.try_emplace(value, cause);
  }

  PrecisionPlan& plan_;
  std::vector<int>& exponents_;
  std::vector<ExponentWindow> windows_;
  std::map<int, std::string> causes_;
};

}  // namespace

void rescale(PrecisionPlan& plan) {
  Rescaler rescaler(plan);
  rescaler.solve(free_scales_of(plan.net));
  rescaler.describe();
}

}  // namespace mezzo
