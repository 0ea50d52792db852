#include "mezzo/tools/cli/output/onnx_numerics.h"

#include <cmath>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/profile/html.h"
#include "mezzo/tools/cli/output/numerics_output.h"

namespace mezzo {

namespace {

constexpr std::string_view kChartStyle = R"(
.chart { width: 100%; max-width: 1400px; font-size: 12px }
.verdict { font-size: 16px }
section { content-visibility: auto; contain-intrinsic-size: auto 1800px; width: max-content }
section table { table-layout: fixed; width: 1700px }
section th, section td { overflow: hidden; text-overflow: ellipsis }
td:nth-child(-n + 3), thead th:nth-child(-n + 3) { text-align: left }
section td:last-child { text-align: right }
tr:target { background: #fff3a8 }
a { color: inherit }
)";

// The powers of 2 between which all but a hundredth of the values lie.
std::pair<int, int> bulk_of(const Histogram& histogram) {
  const int64_t tail = (histogram.count - histogram.zeros) / 200;
  const auto beyond_tail = [tail, seen = int64_t{0}](int64_t count) mutable { return (seen += count) > tail; };
  const auto& bins = histogram.exponents;
  return {Histogram::kLowestExponent + (std::find_if(bins.begin(), bins.end(), beyond_tail) - bins.begin()),
          Histogram::kHighestExponent + 1 - (std::find_if(bins.rbegin(), bins.rend(), beyond_tail) - bins.rbegin())};
}

// The nodes in order from left to right, and the powers of 2 upward.
std::string range_chart(const OnnxNumerics& numerics) {
  constexpr double kLeft = 50;
  constexpr double kWidth = 1340;
  constexpr int kTop = 40;
  constexpr int kBottom = -32;
  const auto y_of = [](double exponent) { return 5 * (kTop - std::clamp<double>(exponent, kBottom, kTop)) + 8; };
  const double step = kWidth / static_cast<double>(std::max<size_t>(numerics.nodes.size(), 1));
  std::string chart = fmt::format("<div><svg class=chart viewBox='0 0 1400 {}'>", y_of(kBottom) + 40);
  for (const auto& [top, bottom, colour] :
       {std::tuple(kTop, 16, "#fbe0dc"), {16, -14, "#f4f6f8"}, {-14, -25, "#fdf1cd"}, {-25, kBottom, "#fbe0dc"}})
    chart += fmt::format("<rect x={} y={} width={} height={} fill={} />", kLeft, y_of(top), kWidth,
                         y_of(bottom) - y_of(top), colour);
  for (int exponent = kBottom; exponent <= kTop; exponent += 8)
    chart += fmt::format("<text x={} y={} text-anchor=end>2^{}</text>", kLeft - 6, y_of(exponent) + 4, exponent);
  std::string bulks;
  std::string peaks;
  std::string marks;
  for (size_t i = 0; i < numerics.nodes.size(); ++i) {
    const NodeNumerics& node = numerics.nodes[i];
    const double x = kLeft + step * (static_cast<double>(i) + 0.5);
    const double y = y_of(std::log2(node.histogram.largest));
    if (const auto [low, high] = bulk_of(node.histogram); low < high) {
      bulks += fmt::format("M{:.1f} {}V{}", x, y_of(low), y_of(high));
      peaks += fmt::format("M{:.1f} {:.0f}v2", x, y - 1);
    }
    if (!node.risk.empty())
      marks +=
          fmt::format("<a href=#n{}><circle cx={:.1f} cy={:.0f} r={} fill={}><title>{} {}</title></circle></a>", i, x,
                      y, i == numerics.first_overflow ? 7 : 3, node.risk == "near overflow" ? "#c77700" : "#b3261e",
                      escaped(node.description()), escaped(node.risk));
    if (i % (numerics.nodes.size() / 5 + 1) == 0)
      marks += fmt::format(
          "<path d='M{0:.0f} {1}v30' stroke=#999 /><text x={0:.0f} y={1} dx=4 dy=15>node {2}</text><text x={0:.0f} "
          "y={1} dx=4 dy=29>{3}</text>",
          x, y_of(kBottom), i + 1, escaped(printable(node.layer.substr(0, 36))));
  }
  return fmt::format(
      "{}<path d='{}' stroke=#9db4dc stroke-width={:.2f} /><path d='{}' stroke=#0b3d91 stroke-width={:.2f} "
      "/>{}</svg></div>\n",
      chart, bulks, step, peaks, std::max(step, 1.5), marks);
}

// In sections, which a browser lays out only as they come into view.
std::string table_of_nodes(const OnnxNumerics& numerics, bool at_risk_alone) {
  constexpr int kRows = 100;
  std::string tables;
  for (size_t i = 0, rows = 0; i < numerics.nodes.size(); ++i) {
    const NodeNumerics& node = numerics.nodes[i];
    if (at_risk_alone && node.risk.empty()) continue;
    if (rows++ % kRows == 0)
      tables += fmt::format(
          "{}<section><table><col width=230><col width=290><col width=190><col width=70><col width=50><col "
          "width=592><col span=3 "
          "width=80><thead><tr><th>Node<th>Layer<th>Risk<th>Cost<th>Type<th>{}<th>Largest<th>Flushed<th>Error<tbody>\n",
          rows > 1 ? "</table></section>" : "", heat_map_heading());
    tables += fmt::format(
        "<tr{0}{1}><th title='{2}'>{2}<td title='{3}'>{3}<td>{10}<td>{9}<td>{4}<td>{5}<td>{6:.3g}<td>{7}<td>{8:.1e}\n",
        node.risk.empty() ? "" : " class=risk", at_risk_alone ? "" : fmt::format(" id=n{}", i),
        escaped(printable(node.op + " " + node.node)), escaped(printable(node.layer)), name_of(node.type),
        heat_map_of(node.histogram), node.histogram.largest, escaped(figures_of(node.histogram, node.error)[0]),
        node.error, cost_of(node), node.risk);
  }
  return tables.empty() ? "<p>None.\n" : tables + "</table></section>\n";
}

}  // namespace

std::string numerics_page(const OnnxNumerics& numerics, std::string_view title) {
  return fmt::format(
      "{}<p class='verdict{}'>{}\n<h2>The range along the network</h2><p>The nodes run from left to right. The band "
      "holds 99% of a node's values, "
      "and the dark mark is its largest. A dot is a node at risk; it leads to that node's row.\n{}<h2>Nodes at "
      "risk</h2>{}"
      "<p>A cost is the outputs' error if that node alone ran in 16 bits.\n{}<h2>All {} nodes</h2>{}",
      page_head(title, fmt::format("{}{}", kHeatMapStyle, kChartStyle)), numerics.is_safe() ? "" : " risk",
      escaped(numerics.verdict()), range_chart(numerics), kHeatMapLegend, table_of_nodes(numerics, true),
      numerics.nodes.size(), table_of_nodes(numerics, false));
}

}  // namespace mezzo
