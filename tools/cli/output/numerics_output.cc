#include "mezzo/tools/cli/output/numerics_output.h"
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

namespace mezzo {
namespace {

std::string percent_of(double share) {
  return share == 0 ? "0" : share < 1e-4 ? "<0.01%" : fmt::format("{:.2f}%", 100 * share);
}

std::string fp8_table(const std::vector<Fp8Numerics>& tensors) {
  size_t width = 0;
  for (const Fp8Numerics& tensor : tensors) width = std::max(width, name_of(tensor).size());
  std::string table = fmt::format("\n{:<{}} {:>12}\n", "FP8", width, fmt::join(kFp8Columns, " "));
  for (const Fp8Numerics& tensor : tensors)
    table += fmt::format("{:<{}} {:>12}\n", name_of(tensor), width, fmt::join(figures_of(tensor), " "));
  return table;
}

}  // namespace

std::string sketch(const Histogram& histogram) {
  constexpr std::string_view kShades = " .:+#";
  std::string text;
  for (int exponent = Histogram::kLowestExponent; exponent < Histogram::kHighestExponent; exponent += 2) {
    if (exponent == -24 || exponent == 16) text += '|';
    const size_t bin = exponent - Histogram::kLowestExponent;
    const double share = histogram.share(histogram.exponents[bin] + histogram.exponents[bin + 1]);
    text +=
        kShades[std::ranges::count_if(std::array{0.0, 0.01, 0.1, 0.3}, [&](double level) { return share > level; })];
  }
  return text;
}

std::string name_of(const Fp8Numerics& tensor) {
  return fmt::format("{} {} {}", tensor.layer.empty() ? "(model)" : tensor.layer, tensor.op, tensor.tensor);
}

std::vector<std::string> figures_of(const Fp8Numerics& tensor) {
  return {tensor.format,
          fmt::format("2^{}", std::ilogb(tensor.scale)),
          percent_of(tensor.e4m3.clipped),
          percent_of(tensor.e4m3.flushed),
          percent_of(tensor.e5m2.clipped),
          percent_of(tensor.e5m2.flushed)};
}

std::vector<std::string> figures_of(const Histogram& histogram, double error) {
  const auto percent = [&](int64_t part) { return percent_of(histogram.share(part)); };
  return {percent(histogram.flushed), percent(histogram.subnormal), percent(histogram.overflowing),
          fmt::format("{:.1f}", histogram.headroom_bits()), fmt::format("{:.1e}", error)};
}

std::vector<std::string> numerics_advice(const NumericsReport& report) {
  const std::vector<std::string> layers = report.layers_at_risk();
  return {fmt::format("Loss {:.5g}; in FP32 {:.5g}. Gradients are shown at loss scale {}.", report.loss,
                      report.fp32_loss, report.loss_scale),
          fmt::format("Recommended loss scale: {}", report.recommended_loss_scale),
          layers.empty() ? "No layer is at risk." : fmt::format("Layers at risk: {}", fmt::join(layers, ", "))};
}

std::string numerics_table(const NumericsReport& report) {
  size_t width = 0;
  for (const TensorNumerics& tensor : report.tensors)
    width = std::max({width, tensor.layer.size(), name_of(tensor.kind).size()});
  const auto row = [&](std::string_view name, std::string_view shape, const std::vector<std::string>& figures,
                       std::string_view risk) {
    return fmt::format("{:<{}} {} {:>9}{}{}\n", name, width, shape, fmt::join(figures, " "), risk.empty() ? "" : "  ",
                       risk);
  };
  std::string table;
  for (size_t i = 0; i < report.tensors.size(); ++i) {
    const TensorNumerics& tensor = report.tensors[i];
    if (i == 0 || report.tensors[i - 1].kind != tensor.kind) {
      table += '\n' +
               row(name_of(tensor.kind), kSketchHeading, {"flushed", "subnormal", "overflow", "headroom", "error"}, "");
    }
    table += row(tensor.layer, sketch(tensor.histogram), figures_of(tensor.histogram, tensor.error), tensor.risk);
  }
  if (!report.fp8.empty()) table += fp8_table(report.fp8);
  return fmt::format("{}\n{}", table, fmt::join(numerics_advice(report), "\n"));
}

Record log_numerics(const NumericsReport& report, int64_t step, Console& console) {
  for (const auto& [layer, kind, histogram, error, risk] : report.tensors) {
    console.log({{"event", "tensor"},
                 {"step", step},
                 {"layer", layer},
                 {"kind", std::string(name_of(kind))},
                 {"lowest_exponent", Histogram::kLowestExponent},
                 {"exponents", Shape(histogram.exponents.begin(), histogram.exponents.end())},
                 {"flushed", histogram.share(histogram.flushed)},
                 {"subnormal", histogram.share(histogram.subnormal)},
                 {"overflow", histogram.share(histogram.overflowing + histogram.infinities)},
                 {"nan", histogram.share(histogram.nans)},
                 {"headroom_bits", histogram.headroom_bits()},
                 {"error", error},
                 {"risk", risk}});
  }
  for (const auto& [layer, op, tensor, format, scale, e4m3, e5m2] : report.fp8) {
    console.log({{"event", "fp8_tensor"},
                 {"step", step},
                 {"layer", layer},
                 {"op", op},
                 {"tensor", tensor},
                 {"format", format},
                 {"scale", scale},
                 {"e4m3_clipped", e4m3.clipped},
                 {"e4m3_flushed", e4m3.flushed},
                 {"e5m2_clipped", e5m2.clipped},
                 {"e5m2_flushed", e5m2.flushed}});
  }
  return {{"event", "numerics"},
          {"step", step},
          {"loss", report.loss},
          {"fp32_loss", report.fp32_loss},
          {"loss_scale", report.loss_scale},
          {"recommended_loss_scale", report.recommended_loss_scale},
          {"layers_at_risk", report.layers_at_risk()}};
}

}  // namespace mezzo
