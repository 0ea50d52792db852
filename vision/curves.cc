#include "mezzo/vision/curves.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

namespace mezzo {
namespace {

using Points = std::map<double, double>;  // by epoch

struct Curve {
  std::string_view name;
  std::string_view colour;
  Points points;
};

// 1, 2 or 5 times a power of ten, for about five ticks.
double tick_for(double range) {
  const double power = std::pow(10, std::floor(std::log10(range / 5)));
  return power * (range / power <= 7 ? 1 : range / power <= 14 ? 2 : range / power <= 35 ? 5 : 10);
}

std::string chart_of(std::string_view title, const std::vector<Curve>& curves) {
  double last = 2;
  double low = INFINITY;
  double high = -low;
  for (const Curve& curve : curves) {
    for (const auto& [epoch, value] : curve.points)
      std::tie(last, low, high) = std::tuple(std::max(last, epoch), std::min(low, value), std::max(high, value));
  }
  if (!std::isfinite(high - low)) return "";
  const double tick = tick_for(std::max({high - low, 0.02 * std::abs(high), 1e-6}));
  low = std::floor(low / tick);
  const auto ticks = std::max<int64_t>(std::llround(std::ceil(high / tick) - low), 1);
  const auto x_of = [&](double epoch) { return 55 + 405 * (epoch - 1) / (last - 1); };
  const auto y_of = [&](double value) { return 215 - 170 * (value / tick - low) / static_cast<double>(ticks); };

  std::string svg =
      fmt::format(R"(<svg viewBox="0 0 480 255" role=img aria-label="{0}"><text x=55 y=14 class=title>{0}</text>)"
                  "<text x=257 y=250 text-anchor=middle>epoch</text>",
                  title);
  for (int64_t i = 0; i <= ticks; ++i) {
    const double value = (low + static_cast<double>(i)) * tick;
    svg += fmt::format(
        R"(<path d="M55 {0:.1f}H460" stroke="#e3e6ea"/><text x=49 y={1:.1f} text-anchor=end>{2:.4g}</text>)",
        y_of(value), y_of(value) + 4, value);
  }
  const int64_t stride = std::max<int64_t>(std::llround(tick_for(last)), 1);
  for (int64_t epoch = stride; epoch <= std::llround(last); epoch += stride)
    svg += fmt::format("<text x={:.1f} y=232 text-anchor=middle>{}</text>", x_of(static_cast<double>(epoch)), epoch);
  int legend = 55;
  for (const auto& [name, colour, points] : curves) {
    if (points.empty()) continue;
    std::string line;
    for (const auto& [epoch, value] : points) {
      line += fmt::format("{:.1f},{:.1f} ", x_of(epoch), y_of(value));
      if (points.size() <= 50)
        svg += fmt::format(R"(<circle cx={:.1f} cy={:.1f} r=2.5 fill="{}"/>)", x_of(epoch), y_of(value), colour);
    }
    svg += fmt::format(
        R"(<polyline points="{0}" fill=none stroke="{1}" stroke-width=1.5 /><text x={2} y=33 fill="{1}">&#9679; {3}</text>)",
        line, colour, legend, name);
    legend += 130;
  }
  return svg + "</svg>\n";
}

}  // namespace

std::string learning_curves(const std::filesystem::path& metrics) {
  std::map<std::string, Points> all;
  std::ifstream lines(metrics);
  for (std::string line; std::getline(lines, line);) {
    nlohmann::json record = nlohmann::json::parse(line, nullptr, false);
    if (!record.is_object() || record["event"] != "epoch" || !record["epoch"].is_number_unsigned()) continue;
    for (const auto& [key, value] : record.items()) {
      if (value.is_number()) all[key][record["epoch"].get<double>()] = value.get<double>();
    }
  }
  return chart_of("Loss", {{"training", "#1f6feb", all["loss"]}, {"validation", "#d1600a", all["validation_loss"]}}) +
         chart_of("Validation, in percent", {{"top-1", "#d1600a", all["top1"]},
                                             {"balanced accuracy", "#1a7f37", all["balanced_accuracy"]},
                                             {"mean AP", "#8250df", all["mean_ap"]}});
}

}  // namespace mezzo
