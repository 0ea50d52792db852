#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "mezzo/framework/profile/html.h"
#include "mezzo/tools/cli/output/numerics_output.h"

namespace mezzo {
namespace {

constexpr std::string_view kStyle = R"(
th:first-child { text-align: left; min-width: 150px }
td:last-child { text-align: left }
.risk { color: #b3261e; font-weight: 600 }
.risk th { font-weight: 600 }
.map { display: flex; height: 17px }
.map i { width: 8px; box-sizing: border-box; font-style: normal }
.lost { background: #fbe0dc } .coarse { background: #fdf1cd } .fine { background: #f4f6f8 }
span { padding: 0 6px }
)";

std::string_view zone_of(int exponent) {
  return exponent < -25 || exponent > 15 ? "lost" : exponent < -14 ? "coarse" : "fine";
}

template <class Cell>
std::string map_of(Cell cell) {
  std::string cells;
  for (int exponent = Histogram::kLowestExponent; exponent <= Histogram::kHighestExponent; ++exponent)
    cells += cell(exponent);
  return "<div class=map>" + cells + "</div>";
}

std::string row_of(const TensorNumerics& tensor) {
  const std::string map = map_of([&](int exponent) {
    const double share = tensor.histogram.share(tensor.histogram.exponents[exponent - Histogram::kLowestExponent]);
    if (share == 0) return fmt::format("<i class={}></i>", zone_of(exponent));
    // Even one value must show, because one is enough to overflow.
    return fmt::format(
        "<i class={} style='box-shadow:inset 0 0 0 9px rgb(11 61 145/{:.2f})' title='2^{}: {:.3g}%'></i>",
        zone_of(exponent), std::min(0.15 + 1.5 * std::sqrt(share), 1.0), exponent, 100 * share);
  });
  std::string row =
      fmt::format("<tr{}><th>{}<td>{}", tensor.risk.empty() ? "" : " class=risk", escaped(tensor.layer), map);
  for (const std::string& figure : figures_of(tensor)) row += "<td>" + escaped(figure);
  return row + "<td>" + escaped(tensor.risk) + '\n';
}

std::string fp8_section(const std::vector<Fp8Numerics>& tensors) {
  std::string section = fmt::format("<h2>Each tensor in FP8</h2><table><thead><tr><th>Tensor<th>{}<tbody>\n",
                                    fmt::join(kFp8Columns, "<th>"));
  for (const Fp8Numerics& tensor : tensors) {
    section += "<tr><th>" + escaped(name_of(tensor));
    for (const std::string& figure : figures_of(tensor)) section += "<td>" + escaped(figure);
    section += '\n';
  }
  return section + "</table>\n";
}

}  // namespace

std::string numerics_page(const NumericsReport& report, std::string_view title) {
  std::string page = page_head(title, kStyle);
  for (const std::string& line : numerics_advice(report)) page += "<p>" + escaped(line) + '\n';
  page +=
      "<p>Each row shows where a tensor's values lie by power of 2; darker is more. In FP16 they are <span "
      "class=fine>normal</span> "
      "<span class=coarse>subnormal</span> or <span class=lost>flushed to zero or overflowing</span>. Headroom is in "
      "bits, and "
      "error is against an FP32 run of the same batch.\n";
  const std::string axis =
      map_of([](int exponent) { return exponent % 8 == 0 ? fmt::format("<i>{}</i>", exponent) : "<i></i>"; });
  for (const TensorKind kind : {TensorKind::kActivation, TensorKind::kGradient, TensorKind::kWeightGradient}) {
    page += fmt::format(
        "<h2>Each layer's "
        "{}</"
        "h2><table><thead><tr><th>Layer<th>{}<th>Flushed<th>Subnormal<th>Overflow<th>Headroom<th>Error<th><tbody>\n",
        name_of(kind), axis);
    for (const TensorNumerics& tensor : report.tensors) page += tensor.kind == kind ? row_of(tensor) : "";
    page += "</table>\n";
  }
  return report.fp8.empty() ? page : page + fp8_section(report.fp8);
}

}  // namespace mezzo
