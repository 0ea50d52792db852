#include "mezzo/models/onnx/head.h"

#include <set>

#include "mezzo/framework/tensor/random.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/models/onnx/annotations.h"
#include "mezzo/models/onnx/source.h"

namespace mezzo {

namespace {

constexpr const char* kClassAxisKey = "mezzo.class_axis";
constexpr const char* kHeadKey = "mezzo.head";

class HeadFinder {
 public:
  explicit HeadFinder(onnx::Graph& graph) {
    for (onnx::Weight& weight : *graph.mutable_weight()) {
      if (role_of(weight) == WeightRole::kParameter) weights_[weight.name()] = &weight;
    }
    for (onnx::Node& node : *graph.mutable_node()) makers_[node.output(0)] = &node;
  }

  onnx::Node* maker_of(const std::string& value) const {
    return makers_.contains(value) && !value.empty() ? makers_.at(value) : nullptr;
  }

  // Back from the logits, through what leaves the classes alone. Two heads may be averaged, but not behind a pool.
  bool reaches_head(const std::string& value, bool is_pooled = false, int depth = 0) {
    static const std::set<std::string> kViews = {"Identity", "Reshape", "Flatten", "Squeeze", "Cast", "Dropout", "Div"};
    static const std::set<std::string> kPools = {"GlobalAveragePool", "AveragePool", "ReduceMean", "Relu"};
    onnx::Node* node = maker_of(value);
    if (node == nullptr || node->input().empty() || depth > 12) return false;
    const std::string& op = node->op();
    if (op == "Reshape") reshapes.push_back(node);
    if (kViews.contains(op) || kPools.contains(op))
      return reaches_head(node->input(0), is_pooled || kPools.contains(op), depth + 1);
    if (node->input_size() < 2) return false;
    if (op == "Add") {
      const auto is_part = [&](const std::string& term) {
        return take(term, 0) || reaches_head(term, is_pooled, depth + 1);
      };
      return (!is_pooled || weights_.contains(node->input(0)) || weights_.contains(node->input(1))) &&
             is_part(node->input(0)) && is_part(node->input(1));
    }
    const auto turned = std::ranges::find(node->attribute(), "transB", &onnx::Attribute::name);
    const bool is_linear = op == "MatMul" || op == "Gemm";
    if (!(is_linear || op == "Conv") ||
        !take(node->input(1), is_linear && (turned == node->attribute().end() || turned->integer() == 0) ? 1 : 0))
      return false;
    if (node->input_size() > 2) take(node->input(2), 0);
    nodes.push_back(node);
    return true;
  }

  std::vector<std::pair<onnx::Weight*, int>> weights;  // each with its axis of classes
  std::vector<onnx::Node*> nodes;
  std::vector<onnx::Node*> reshapes;

 private:
  bool take(const std::string& value, int axis) {
    const onnx::Node* turn = maker_of(value);
    const bool is_turned = turn != nullptr && turn->op() == "Transpose" && turn->input_size() == 1;
    const auto found = weights_.find(is_turned ? turn->input(0) : value);
    if (is_turned) axis = 1 - axis;
    if (found == weights_.end() || axis >= found->second->shape_size()) return false;
    weights.emplace_back(found->second, axis);
    return true;
  }

  std::map<std::string, onnx::Weight*> weights_;
  std::map<std::string, onnx::Node*> makers_;
};

onnx::Port::Shape& shape_of_logits(onnx::Graph& graph) {
  return *graph.mutable_output(0)->mutable_type()->mutable_tensor()->mutable_shape();
}

void add_head(onnx::Graph& graph) {
  const int64_t width = shape_of_logits(graph).axis(1).size();
  require(width >= 1 && width <= 1 << 20, "it ends in no linear layer, and does not say how many features it gives");
  for (const auto& [name, shape] : {std::pair("new_head.weight", Shape{1, width}), {"new_head.bias", Shape{1}}}) {
    onnx::Weight& weight = *graph.add_weight();
    weight.set_name(name);
    weight.set_element(graph.output(0).type().tensor().element());
    set_values(weight, Tensor::zeros(shape));
    set_role(weight, WeightRole::kParameter);
    set_property(*weight.mutable_property(), kNameKey, name);
  }
  set_integer(add_onnx_node(graph, "Gemm", {graph.output(0).name(), "new_head.weight", "new_head.bias"},
                            "new_head.logits", "new_head"),
              "transB", 1);
  graph.mutable_output(0)->set_name("new_head.logits");
}

// So that it can be frozen and hooked, it is a layer of its own with its weights in it.
std::string name_head(const HeadFinder& finder) {
  std::string layer = property_of(finder.nodes[0]->property(), kLayerKey);
  const auto name_of_weight = [](const auto& entry) { return property_of(entry.first->property(), kNameKey); };
  const bool is_plain = layer.find_first_of("/\\\"") == std::string::npos &&
                        std::ranges::all_of(layer, [](char each) { return each >= ' ' && each < 127; });
  if (is_plain && std::ranges::any_of(finder.weights, [&](const auto& entry) {
        return name_of_weight(entry).starts_with(layer + ".");
      }))
    return layer;
  for (onnx::Node* node : finder.nodes) set_property(*node->mutable_property(), kLayerKey, "head");
  for (const auto& [weight, axis] : finder.weights)
    set_property(*weight->mutable_property(), kNameKey, weight->shape_size() > 1 ? "head.weight" : "head.bias");
  return "head";
}

void mark_classes(const HeadFinder& finder) {
  for (const auto& [weight, axis] : finder.weights)
    set_property(*weight->mutable_property(), kClassAxisKey, std::to_string(axis));
  // Their shapes hold the old number of classes.
  for (onnx::Node* node : finder.reshapes) {
    node->set_op("Flatten");
    node->mutable_input()->DeleteSubrange(1, node->input_size() - 1);
    node->clear_attribute();
  }
}

// 0 unless they agree.
int64_t classes_in(const HeadFinder& finder) {
  std::set<int64_t> counts;
  for (const auto& [weight, axis] : finder.weights) counts.insert(weight->shape(axis));
  return counts.size() == 1 ? *counts.begin() : 0;
}

}  // namespace

FoundHead find_head(onnx::Graph& graph) {
  onnx::Port::Shape& shape = shape_of_logits(graph);
  while (shape.axis_size() < 2 && (shape.axis().empty() || shape.axis(0).ByteSizeLong() == 0)) shape.add_axis();
  require(shape.axis_size() == 2,
          "it is no image classifier, whose first output is [batch, classes]; train it with the library's OnnxModel");
  FoundHead found;
  HeadFinder finder(graph);
  onnx::Node* last = finder.maker_of(graph.output(0).name());
  while (last != nullptr && last->op() == "Identity" && last->input_size() == 1) last = finder.maker_of(last->input(0));
  if (last != nullptr && (last->op().ends_with("Softmax") || last->op() == "Sigmoid")) {
    found.dropped = std::exchange(*last->mutable_op(), "Identity");
    last->clear_attribute();
  }
  found.classes = finder.reaches_head(graph.output(0).name()) && !finder.nodes.empty() ? classes_in(finder) : 0;
  require(found.classes <= 1 << 20, "its head has {} classes", found.classes);
  // PyTorch's model has auxiliary heads for as many classes.
  for (int output = 1; output < graph.output_size() && found.classes > 0; ++output) {
    if (HeadFinder other(graph); other.reaches_head(graph.output(output).name()) && classes_in(other) == found.classes)
      mark_classes(other);
  }
  graph.mutable_output()->DeleteSubrange(1, graph.output_size() - 1);
  if (found.classes == 0) {
    add_head(graph);
    (finder = HeadFinder(graph)).reaches_head(graph.output(0).name());
  }
  mark_classes(finder);
  set_property(*graph.mutable_property(), kHeadKey, name_head(finder));
  drop_unread_nodes(graph);
  return found;
}

std::string head_layer_of(const onnx::Graph& graph) { return property_of(graph.property(), kHeadKey); }

void renew_head(onnx::Graph& graph, int64_t classes) {
  require(graph.output_size() == 1 && shape_of_logits(graph).axis_size() == 2, "the stored graph is no classifier's");
  onnx::Port::Axis& of_classes = *shape_of_logits(graph).mutable_axis(1);
  of_classes.Clear();
  of_classes.set_size(classes);
  for (onnx::Weight& weight : *graph.mutable_weight()) {
    const std::string axis = property_of(weight.property(), kClassAxisKey);
    Shape shape = shape_of(weight);
    if (axis.empty() || std::ssize(shape) <= (axis == "1" ? 1 : 0)) continue;
    shape[axis == "1" ? 1 : 0] = classes;
    // As PyTorch's layers start.
    const float bound =
        shape.size() > 1 ? std::sqrt(static_cast<float>(classes) / static_cast<float>(numel_of(shape))) : 0;
    set_values(weight, random_uniform(shape, -bound, bound));
    const auto port = std::ranges::find(graph.input(), weight.name(), &onnx::Port::name);
    if (port != graph.input().end()) graph.mutable_input()->erase(port);
  }
}

}  // namespace mezzo
