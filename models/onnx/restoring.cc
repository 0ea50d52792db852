#include "mezzo/models/onnx/graph.h"

#include <algorithm>
#include <cctype>

#include "mezzo/models/onnx/annotations.h"

namespace mezzo {

namespace {

// A pattern is written as nested calls of ONNX's ops, whose further inputs do not count.
//   x      any value; the same one wherever that name stands, except for _
//   #x     a constant; @x a weight; 0.5 a constant of that value
//   ~T     T, behind any casts
//   Op?    that op, or else its longest argument by itself
struct Term {
  static Term read(std::string_view& text) {
    Term term;
    const size_t length = text.size();
    const auto take = [&](char mark) { return text.starts_with(mark) && (text.remove_prefix(1), true); };
    while (take(' ')) {
    }
    term.behind_casts = take('~');
    term.name = text.substr(0, text.find_first_of("?(,)"));
    text.remove_prefix(term.name.size());
    term.is_optional = take('?');
    for (bool more = take('('); more; more = take(',') || !take(')')) term.arguments.push_back(read(text));
    term.length = length - text.size();
    return term;
  }

  std::string name;
  bool behind_casts = false;
  bool is_optional = false;
  size_t length = 0;
  std::vector<Term> arguments;
};

struct Match {
  const OnnxNode* first(std::string_view op) const {
    const auto found = std::ranges::find(nodes, op, &OnnxNode::op);
    return found != nodes.end() ? *found : nullptr;
  }

  const ImportedGraph* graph;
  std::map<std::string, int> values;
  std::vector<const OnnxNode*> nodes;  // from the last
};

struct Rewrite {
  std::string_view pattern;
  std::string_view replacement;
  bool (*holds)(const Match&) = nullptr;
};

bool has_real(const OnnxNode* node, std::string_view name, float otherwise, float wanted) {
  const onnx::Attribute* given = node->attribute(name);
  return std::abs((given != nullptr ? given->real() : otherwise) - wanted) < 1e-6F;
}

bool is_hard_swish(const Match& match) {
  return has_real(match.first("HardSigmoid"), "alpha", 0.2F, 1.0F / 6) &&
         has_real(match.first("HardSigmoid"), "beta", 0.5F, 0.5F);
}
bool draws_shares(const Match& match) {
  return has_real(match.first("RandomUniformLike"), "low", 0, 0) &&
         has_real(match.first("RandomUniformLike"), "high", 1, 1);
}
bool is_of_attention(const Match& match) {
  return std::ranges::all_of(
      match.nodes, [](const OnnxNode* node) { return source_of(*node->written) == "scaled_dot_product_attention"; });
}

bool is_over_keys(const Match& match) {
  const onnx::Attribute* axis = match.first("Softmax")->attribute("axis");
  return axis != nullptr && axis->integer() == -1;
}

// Over all axes but the second, by a norm that updates nothing.
bool takes_batch_statistics(const Match& match) {
  const auto integer_of = [](const OnnxNode* node, std::string_view name, int64_t otherwise) {
    return node->attribute(name) != nullptr ? node->attribute(name)->integer() : otherwise;
  };
  Shape keeps_axes;
  for (const OnnxNode* node : match.nodes) {
    if (node->op == "ReduceMean") keeps_axes.push_back(integer_of(node, "keepdims", 1));
  }
  const int given = match.values.at("axes");
  if (given < 0 || !match.graph->fixed[given].is_constant() || is_floating(match.graph->fixed[given].dtype()) ||
      keeps_axes != Shape{0, 0, 1, 1} || integer_of(match.nodes[0], "training_mode", 0) != 0 ||
      match.nodes[0]->outputs.size() > 1)
    return false;
  const Shape axes = match.graph->fixed[given].integers();
  Shape others(axes.size());
  for (size_t i = 1; i < others.size(); ++i) others[i] = static_cast<int64_t>(i) + 1;
  return !axes.empty() && axes == others;
}

// The first that matches a node takes its place.
constexpr Rewrite kRewrites[] = {
    {"Add(MatMul(x, w), @b)", ".Linear(x, w, @b)"},
    {"Mul(x, Sigmoid(x))", ".Silu(x)"},
    {"Mul(x, HardSigmoid(x))", "HardSwish(x)", is_hard_swish},
    {"Reciprocal(Sqrt(x))", ".Rsqrt(x)"},
    {"Div(~1, Sqrt(x))", ".Rsqrt(x)"},
    {"Mul(Mul(x, Add(Erf(Div(x, ~1.41421356)), ~1)), ~0.5)", "Gelu(x)"},
    {"Mul(Mul(x, ~0.5), Add(Erf(Div(x, ~1.41421356)), ~1))", "Gelu(x)"},
    {"Mul(x, Mul(~0.5, Add(Erf(Div(x, ~1.41421356)), ~1)))", "Gelu(x)"},
    {"Mul(x, ~Div?(~Less(~RandomUniformLike(like), ~#kept), ~#divisor))", ".DropPath(x, like, #kept, #divisor)",
     draws_shares},
    {"Mul(Div(x, ~#divisor), Floor(Add(~#kept, RandomUniformLike(like))))", ".DropPath(x, like, #kept, #divisor)",
     draws_shares},
    {"BatchNormalization(x, w, b, ReduceMean(x, axes), "
     "ReduceMean(Mul(Sub(x, ReduceMean(x, axes)), Sub(x, ReduceMean(x, axes))), axes))",
     ".Standardize(x, w, b)", takes_batch_statistics},
    {"Reshape(Transpose(Reshape(k)))", ".SwapLastAxes(k)", is_of_attention},
    {"MatMul(Dropout?(~Where?(IsNaN(_), ~0, Softmax(Add?(MatMul(Mul(q, #a), Mul(k, #b)), mask))), ratio), v)",
     ".Attention(q, k, v, mask, #a, #b, ratio)", is_over_keys},
};

class Restorer {
 public:
  explicit Restorer(ImportedGraph& graph) : graph_(graph), makers_(graph.fixed.size()), readers_(graph.fixed.size()) {
    for (const int value : graph.outputs) ++readers_[value];
    for (const OnnxNode& node : graph.nodes) {
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (node.inputs[i] >= 0 && node.reads_elements_of(i)) ++readers_[node.inputs[i]];
      }
      if (node.outputs[0] >= 0) makers_[node.outputs[0]] = &node;
    }
  }

  void apply(const Rewrite& rewrite) {
    std::string_view text = rewrite.pattern;
    const Term pattern = Term::read(text);
    const Term replacement = Term::read(text = rewrite.replacement);
    for (OnnxNode& node : graph_.nodes) {
      Match match{&graph_};
      if (node.op != pattern.name || node.dependence < Dependence::kWeights ||
          !matches(pattern, node.outputs[0], match))
        continue;
      // A mask that others read must be drawn once, and a product need not be computed twice.
      const auto is_shared = [&](const OnnxNode* inner) {
        return inner != &node && inner->op != "IsNaN" &&
               readers_[inner->outputs[0]] >
                   std::ranges::count(match.nodes, inner) + (inner->op == "Softmax" && match.first("IsNaN") ? 1 : 0);
      };
      if (std::ranges::any_of(match.nodes, is_shared) || (rewrite.holds != nullptr && !rewrite.holds(match))) continue;
      node.op = replacement.name;
      if (node.op == ".Linear") node.layer = match.first("MatMul")->layer;
      node.inputs.clear();
      for (const Term& argument : replacement.arguments)
        node.inputs.push_back(match.values.contains(argument.name) ? match.values.at(argument.name) : -1);
    }
  }

 private:
  bool matches_leaf(const Term& term, int value, Match& match) const {
    if (std::isdigit(term.name[0]) != 0) {
      const std::optional<float> number =
          value >= 0 && graph_.fixed[value].numel() == 1 ? graph_.fixed[value].number() : std::nullopt;
      return number && std::abs(*number - std::stof(term.name)) < 1e-6F;
    }
    const Dependence dependence = value >= 0 ? graph_.dependences[value] : Dependence::kData;
    if (term.name[0] == '#' && (dependence > Dependence::kShapes || graph_.fixed[value].numel() != 1)) return false;
    if (term.name[0] == '@' && dependence != Dependence::kWeights) return false;
    return term.name == "_" || match.values.try_emplace(term.name, value).first->second == value;
  }

  bool matches_node(const Term& term, const OnnxNode& node, Match& match) const {
    const bool commutes = (node.op == "Add" || node.op == "Mul") && node.inputs.size() == 2;
    for (size_t turn = 0; node.op == term.name && turn < (commutes ? 2 : 1); ++turn) {
      Match attempt = match;
      attempt.nodes.push_back(&node);
      bool all = true;
      for (size_t i = 0; all && i < term.arguments.size(); ++i)
        all = matches(term.arguments[i], i < node.inputs.size() ? node.inputs[i ^ turn] : -1, attempt);
      if (all) return match = std::move(attempt), true;
    }
    return false;
  }

  bool matches(const Term& term, int value, Match& match) const {
    const auto maker = [&] { return value >= 0 ? makers_[value] : nullptr; };
    while (term.behind_casts && maker() != nullptr && maker()->op.starts_with("Cast") && !maker()->inputs.empty())
      value = maker()->inputs[0];
    if (term.arguments.empty()) return matches_leaf(term, value, match);
    if (maker() != nullptr && matches_node(term, *maker(), match)) return true;
    return term.is_optional && matches(*std::ranges::max_element(term.arguments, {}, &Term::length), value, match);
  }

  ImportedGraph& graph_;
  std::vector<const OnnxNode*> makers_;
  std::vector<int> readers_;
};

// Each mask is made additive once, for all the layers that take it.
void add_mask_nodes(ImportedGraph& graph) {
  std::map<std::tuple<int, int, bool>, int> made;
  for (OnnxNode& node : std::exchange(graph.nodes, {})) {
    if (node.op.ends_with("Attention") && node.inputs.size() > 3 && node.inputs[3] >= 0) {
      const int mask = node.inputs[3];
      const Dependence dependence = std::max(
          {graph.dependences[mask], Dependence::kShapes, node.condition >= 0 ? node.dependence : Dependence::kNothing});
      const auto [entry, is_new] = made.try_emplace({mask, node.condition, node.branch});
      if (is_new) {
        entry->second = graph.add_value("", dependence);
        graph.nodes.push_back({".AdditiveMask",
                               {mask},
                               {entry->second},
                               node.written,
                               node.layer,
                               dependence,
                               node.condition,
                               node.branch});
      }
      node.inputs[3] = entry->second;
    }
    graph.nodes.push_back(std::move(node));
  }
}

}  // namespace

void restore_ops(ImportedGraph& graph) {
  Restorer restorer(graph);
  for (const Rewrite& rewrite : kRewrites) restorer.apply(rewrite);
  add_mask_nodes(graph);
  graph.prune();
}

}  // namespace mezzo
