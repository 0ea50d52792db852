#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "mezzo/framework/profile/html.h"
#include "mezzo/tools/cli/output/numerics_output.h"

namespace mezzo {
namespace {

std::string row_of(const TensorNumerics& tensor) {
  std::string row = fmt::format("<tr{}><th>{}<td>{}", tensor.risk.empty() ? "" : " class=risk", escaped(tensor.layer),
                                heat_map_of(tensor.histogram));
  for (const std::string& figure : figures_of(tensor.histogram, tensor.error)) row += "<td>" + escaped(figure);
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

// The zones are at 8 pixels to an exponent, from -48.
const std::string_view kHeatMapStyle = R"(
th:first-child { text-align: left; min-width: 150px }
td:last-child { text-align: left }
.risk { color: #b3261e; font-weight: 600 }
.risk th { font-weight: 600 }
.map { display: block; width: 576px; height: 17px; fill: #0b3d91 }
td .map { background: linear-gradient(90deg, #fbe0dc 184px, #fdf1cd 0 272px, #f4f6f8 0 512px, #fbe0dc 0) }
th .map { fill: #1b1f24 }
.lost { background: #fbe0dc } .coarse { background: #fdf1cd } .fine { background: #f4f6f8 }
span { padding: 0 6px }
)";

const std::string_view kHeatMapLegend =
    "<p>Each row shows where a tensor's values lie by power of 2; darker is more. In FP16 they are <span "
    "class=fine>normal</span> "
    "<span class=coarse>subnormal</span> or <span class=lost>flushed to zero or overflowing</span>. Headroom is in "
    "bits, and "
    "error is against an FP32 run of the same batch.\n";

// One path for each shade, so that a page of thousands stays light.
std::string heat_map_of(const Histogram& histogram) {
  constexpr int kShades = 6;
  std::map<int, std::string> paths;
  for (size_t bin = 0; bin < histogram.exponents.size(); ++bin) {
    // Even one value must show, because one is enough to overflow.
    if (const double share = histogram.share(histogram.exponents[bin]); share > 0)
      paths[std::min(static_cast<int>(std::ceil(kShades * 1.8 * std::sqrt(share))), kShades)] +=
          fmt::format("M{} 0h8v17h-8z", 8 * bin);
  }
  std::string map = "<svg class=map>";
  for (const auto& [shade, path] : paths)
    map += fmt::format("<path opacity={:.2f} d='{}'/>", static_cast<double>(shade) / kShades, path);
  return map + "</svg>";
}

std::string heat_map_heading() {
  std::string axis = "<svg class=map>";
  for (int exponent = Histogram::kLowestExponent; exponent <= Histogram::kHighestExponent; exponent += 8)
    axis += fmt::format("<text x={} y=13>{}</text>", 8 * (exponent - Histogram::kLowestExponent), exponent);
  return axis + "</svg>";
}

std::string numerics_page(const NumericsReport& report, std::string_view title) {
  std::string page = page_head(title, kHeatMapStyle);
  for (const std::string& line : numerics_advice(report)) page += "<p>" + escaped(line) + '\n';
  page += kHeatMapLegend;
  for (const TensorKind kind : {TensorKind::kActivation, TensorKind::kGradient, TensorKind::kWeightGradient}) {
    page += fmt::format(
        "<h2>Each layer's "
        "{}</"
        "h2><table><thead><tr><th>Layer<th>{}<th>Flushed<th>Subnormal<th>Overflow<th>Headroom<th>Error<th><tbody>\n",
        name_of(kind), heat_map_heading());
    for (const TensorNumerics& tensor : report.tensors) page += tensor.kind == kind ? row_of(tensor) : "";
    page += "</table>\n";
  }
  return report.fp8.empty() ? page : page + fp8_section(report.fp8);
}

}  // namespace mezzo
