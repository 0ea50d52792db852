#include "mezzo/tools/cli/output/onnx_numerics.h"

#include <fmt/ranges.h>

#include "mezzo/framework/data/names.h"
#include "mezzo/tools/cli/output/numerics_output.h"

namespace mezzo {

std::string cost_of(const NodeNumerics& node) {
  return std::isnan(node.cost) ? "untried" : fmt::format("{:.1e}", node.cost);
}

std::string numerics_table(const OnnxNumerics& numerics) {
  constexpr size_t kMostRows = 30;
  std::vector<const NodeNumerics*> at_risk;
  for (const NodeNumerics& node : numerics.nodes) {
    if (!node.risk.empty()) at_risk.push_back(&node);
  }
  const size_t count = at_risk.size();
  if (count == 0) return fmt::format("None of {} nodes is at risk.\n{}", numerics.nodes.size(), numerics.verdict());
  std::ranges::stable_sort(at_risk, std::greater(), [&](const NodeNumerics* node) {
    const size_t place = node - numerics.nodes.data();
    return std::pair(place == numerics.first_overflow || place == numerics.first_not_finite,
                     std::isnan(node->cost) ? 0 : node->cost);
  });
  at_risk.resize(std::min(count, kMostRows));
  std::ranges::sort(at_risk);
  std::string table = fmt::format("{} {:>9} {:>9} {:>9}\n", kSketchHeading, "largest", "error", "cost");
  for (const NodeNumerics* node : at_risk)
    table += fmt::format("{} {:>9.3g} {:>9.1e} {:>9}  {} {}\n", sketch(node->histogram), node->histogram.largest,
                         node->error, cost_of(*node), node->description(), node->risk);
  return fmt::format(
      "{}\n{} of {} nodes are at risk{}. A cost is the outputs' error if that node alone ran in 16 bits.\n{}", table,
      count, numerics.nodes.size(),
      count > kMostRows ? fmt::format("; these are the {} costliest, and --html and --json have all", kMostRows) : "",
      numerics.verdict());
}

Record log_numerics(const OnnxNumerics& numerics, Console& console) {
  std::vector<std::string> nodes;
  std::vector<std::string> layers;
  for (const NodeNumerics& node : numerics.nodes) {
    const Histogram& histogram = node.histogram;
    console.log({{"event", "node"},
                 {"node", node.node},
                 {"op", node.op},
                 {"layer", node.layer},
                 {"type", std::string(name_of(node.type))},
                 {"largest", histogram.largest},
                 {"flushed", histogram.share(histogram.flushed)},
                 {"overflow", histogram.share(histogram.overflowing)},
                 {"headroom_bits", histogram.headroom_bits()},
                 {"error", node.error},
                 {"cost", node.cost},
                 {"risk", node.risk}});
    if (node.risk.empty()) continue;
    nodes.push_back(node.node);
    if (!node.layer.empty() && std::ranges::count(layers, node.layer) == 0) layers.push_back(node.layer);
  }
  Record record{{"event", "numerics"},
                {"precision", std::string(name_of(numerics.options.precision))},
                {"safe", numerics.is_safe()},
                {"error", numerics.error},
                {"tolerance", numerics.options.tolerance},
                {"verdict", numerics.verdict()},
                {"nodes_at_risk", nodes},
                {"layers_at_risk", layers}};
  if (numerics.first_overflow != OnnxNumerics::kNone)
    record.push_back({"first_overflow", numerics.nodes[numerics.first_overflow].node});
  return record;
}

}  // namespace mezzo
