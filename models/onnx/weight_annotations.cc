#include "mezzo/models/onnx/annotations.h"

#include <algorithm>
#include <map>
#include <set>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

namespace {

constexpr const char* kRoleKey = "mezzo.role";
constexpr std::array<std::string_view, 4> kRoleNames = {"constant", "parameter", "statistic", "kept"};
constexpr const char* kSignatureKey = "pkg.torch.export.ExportedProgram.graph_signature";

// What PyTorch calls that input of such a node, if it is always a weight.
std::string weight_name_at(const onnx::Node& node, int input) {
  static const std::vector<std::string> kUsual = {"weight", "bias"};
  static const std::map<std::string, std::vector<std::string>> kNames = {
      {"Conv", kUsual},
      {"ConvTranspose", kUsual},
      {"Gemm", kUsual},
      {"MatMul", {"weight"}},
      {"PRelu", {"weight"}},
      {"LayerNormalization", kUsual},
      {"RMSNormalization", {"weight"}},
      {"GroupNormalization", kUsual},
      {"BatchNormalization", {"weight", "bias", "running_mean", "running_var"}},
      {"LSTM", {"W", "R", "B"}},
      {"GRU", {"W", "R", "B"}},
      {"RNN", {"W", "R", "B"}}};
  const auto found = kNames.find(node.op());
  return found != kNames.end() && input >= 1 && input <= std::ssize(found->second) ? found->second[input - 1] : "";
}

bool is_float_weight(const onnx::Weight& weight) {
  return dtype_of(weight.element()) == DType::kFloat32 && numel_of(shape_of(weight)) > 0;
}

class WeightAnnotator {
 public:
  explicit WeightAnnotator(onnx::Model& model)
      : graph_(*model.mutable_graph()),
        is_of_pytorch_(model.producer() == "pytorch"),
        is_ours_(model.producer() == "Mezzo") {
    // Its lines read: p_fc_weight: PARAMETER target='fc.weight'
    for (const std::string& line : lines_of(property_of(graph_.property(), kSignatureKey))) {
      const size_t begin = line.find(" target='");
      const std::string name = begin != std::string::npos ? line.substr(begin + 9, line.rfind('\'') - begin - 9) : "";
      if (name.empty() || line.find("_MUTATION ") != std::string::npos) continue;
      placeholders_[name] = "%" + line.substr(0, line.find(':')) + ",";
      declared_[name] = line.find(": PARAMETER ") != std::string::npos ? WeightRole::kParameter
                        : line.ends_with("persistent=True")            ? WeightRole::kKept
                                                                       : WeightRole::kConstant;
    }
    graph_.clear_property();
    if (!is_of_pytorch_ && std::ranges::none_of(graph_.weight(), is_float_weight)) hoist_constants();
    for (onnx::Weight& weight : *graph_.mutable_weight()) weights_[weight.name()] = &weight;
    if (is_of_pytorch_ && declared_.empty()) copy_repeated_weights();
    for (onnx::Node& node : *graph_.mutable_node()) note_uses(node);
    for (onnx::Weight& weight : *graph_.mutable_weight()) annotate(weight);
    note_what_is_lacked();
  }

 private:
  struct Use {
    const onnx::Node* node;
    int input;
  };

  static std::string layer_of(const onnx::Node& node) { return property_of(node.property(), kLayerKey); }

  // Some exporters write all weights as nodes.
  void hoist_constants() {
    erase_nodes_if([&](onnx::Node& node) {
      if (node.op() != "Constant" || node.attribute_size() != 1 || node.output_size() != 1 ||
          !is_float_weight(node.attribute(0).tensor()))
        return false;
      graph_.add_weight()->Swap(node.mutable_attribute(0)->mutable_tensor());
      graph_.mutable_weight()->rbegin()->set_name(node.output(0));
      return true;
    });
  }

  template <class Predicate>
  void erase_nodes_if(Predicate goes) {
    google::protobuf::RepeatedPtrField<onnx::Node> given;
    given.Swap(graph_.mutable_node());
    for (onnx::Node& node : given) {
      if (!goes(node)) graph_.mutable_node()->Add(std::move(node));
    }
  }

  void add_copy(const std::string& original, const std::string& name) {
    require((copied_bytes_ += weights_.at(original)->ByteSizeLong()) < 1 << 30,
            "its repeated weights would fill the memory");
    onnx::Weight& copy = *graph_.add_weight() = *weights_.at(original);
    copy.set_name(name);
    copy.clear_property();
    weights_[name] = &copy;
  }

  // The older exporter stores weights of equal values once, and makes the others with Identity.
  void copy_repeated_weights() {
    erase_nodes_if([&](const onnx::Node& node) {
      const bool is_copy = node.op() == "Identity" && node.input_size() == 1 && node.output_size() == 1 &&
                           weights_.contains(node.input(0)) && !weights_.contains(node.output(0));
      if (is_copy) add_copy(node.input(0), node.output(0));
      return is_copy;
    });
  }

  // A layer that reads another's weight in place of its own either shares it, or had one of the same values, which the
  // optimiser merged. PyTorch's call tells which. Without that, a matrix is taken to be shared, and a vector not.
  void note_uses(onnx::Node& node) {
    for (int input = 0; input < node.input_size(); ++input) {
      if (!weights_.contains(node.input(input))) continue;
      onnx::Weight& weight = *weights_.at(node.input(input));
      const std::string part =
          input == 0 && (node.op() == "Gather" || node.op() == "Transpose") ? "weight" : weight_name_at(node, input);
      const std::string own = layer_of(node) + "." + part;
      const bool is_missing = declared_.contains(own) && !weights_.contains(own) && declared_.contains(weight.name());
      const bool shares_statistic =
          part.starts_with("running_") && std::ranges::any_of(uses_[weight.name()], [&](const Use& use) {
            return layer_of(*use.node) != layer_of(node) || use.input != input;
          });
      const std::string arguments = property_of(node.property(), kArgumentsKey);
      const auto was_passed = [&](const std::string& name) {
        return placeholders_.contains(name) && arguments.find(placeholders_.at(name)) != std::string::npos;
      };
      const bool seems_merged =
          (is_missing && weight.shape_size() < 2) || (shares_statistic && !weights_.contains(own));
      if (!was_passed(weight.name()) && (seems_merged || (is_missing && was_passed(own)))) {
        add_copy(weight.name(), own);
        node.set_input(input, own);
      } else if (is_missing && tied_.insert(own).second) {
        set_property(*weight.mutable_property(), kTiesKey, property_of(weight.property(), kTiesKey) + own + "\n");
      }
      uses_[node.input(input)].push_back({&node, input});
    }
  }

  // An exporter made it up.
  bool is_nameless(const std::string& name) const {
    if (is_ours_) return name.find("/constant_") != std::string::npos;
    if (!declared_.empty()) return !declared_.contains(name);
    return is_of_pytorch_ && (name.starts_with("onnx::") || name.starts_with('/') ||
                              name.find_first_not_of("0123456789") == std::string::npos);
  }

  static bool could_be_learned(const Use& use) {
    static const std::set<std::string> kOfAnyInput = {"Add", "Mul", "Concat", "Einsum", "MatMul", "Gemm"};
    static const std::set<std::string> kOfTheFirst = {
        "Gather",   "GatherND", "Reshape", "Transpose", "Expand",  "Tile",     "Slice", "Split", "Squeeze", "Unsqueeze",
        "Identity", "Cast",     "Exp",     "Sigmoid",   "Softmax", "Softplus", "Tanh",  "Clip",  "Resize",  "Flatten"};
    return kOfAnyInput.contains(use.node->op()) || (use.input == 0 && kOfTheFirst.contains(use.node->op()));
  }

  bool looks_learned(const onnx::Weight& weight, const std::vector<Use>& uses) const {
    if (is_nameless(weight.name()) || numel_of(shape_of(weight)) == 1 || std::ranges::none_of(uses, could_be_learned))
      return false;
    // What meets an input at once normalises it.
    const auto meets_input = [&](const Use& use) {
      return (use.node->op() == "Mul" || use.node->op() == "Add") &&
             std::ranges::any_of(graph_.input(), [&](const onnx::Port& port) {
               return !weights_.contains(port.name()) && std::ranges::count(use.node->input(), port.name()) > 0;
             });
    };
    const std::vector<float> values = values_of(weight).values();
    const bool is_mask = std::ranges::max(values) == 0 && std::ranges::min(values) <= -100;
    return !is_mask && (is_of_pytorch_ || std::ranges::none_of(uses, meets_input));
  }

  void annotate(onnx::Weight& weight) {
    const std::vector<Use>& uses = uses_[weight.name()];
    const auto use =
        std::ranges::find_if(uses, [](const Use& each) { return !weight_name_at(*each.node, each.input).empty(); });
    const std::string part = use != uses.end() ? weight_name_at(*use->node, use->input) : "";
    const bool is_float = is_float_weight(weight);
    WeightRole role = WeightRole::kConstant;
    std::string name = weight.name();
    if (is_float && part.starts_with("running_") && (!is_nameless(name) || declared_.empty())) {
      role = WeightRole::kStatistic;
    } else if (declared_.contains(name)) {
      role = is_float || declared_.at(name) == WeightRole::kConstant ? declared_.at(name) : WeightRole::kKept;
    } else if (is_float && !part.empty() && is_nameless(name)) {
      // Of a layer that PyTorch does not list so, it is a stand-in such as a bias of zeros, unless a norm was folded
      // into it.
      const std::string layer = layer_of(*use->node);
      const bool is_folded = use->node->op().starts_with("Conv") &&
                             (declared_.empty() ? name.starts_with("onnx::Conv")
                                                : name.ends_with("_bias") ||
                                                      std::ranges::any_of(values_of(weight).values(), std::identity()));
      const bool is_own =
          declared_.empty() ? !is_ours_ && name.starts_with("onnx::") : declared_.contains(layer + "." + part);
      has_folded_ = has_folded_ || is_folded;
      if (is_folded || is_own) role = WeightRole::kParameter;
      if (!layer.empty() && !weights_.contains(layer + "." + part) && renamed_.insert(layer + "." + part).second)
        name = layer + "." + part;
    } else if (is_float && (!part.empty() || looks_learned(weight, uses))) {
      role = WeightRole::kParameter;
    }
    set_role(weight, role);
    if (role == WeightRole::kConstant) return;
    set_property(*weight.mutable_property(), kNameKey, name);
    if (part != "weight" || role != WeightRole::kParameter) return;
    if (use->node->op().starts_with("Conv") && weight.shape_size() == 4)
      set_property(*weight.mutable_property(), kLayoutKey, "filter");
    if (use->node->op() == "MatMul" && weight.shape_size() == 2 && name != weight.name())
      set_property(*weight.mutable_property(), kLayoutKey, "transposed");
  }

  // transformers' encoders and decoders also list their table under a name that no layer reads.
  bool tie_shared_table(const std::string& name) {
    const auto table =
        std::ranges::find_if(weights_, [](const auto& entry) { return entry.first.ends_with("embed_tokens.weight"); });
    if (!name.ends_with("shared.weight") || table == weights_.end()) return false;
    set_property(*table->second->mutable_property(), kTiesKey,
                 property_of(table->second->property(), kTiesKey) + name + "\n");
    return true;
  }

  void note_what_is_lacked() {
    std::string lacked;
    for (const auto& [name, role] : declared_) {
      if (role == WeightRole::kConstant || weights_.contains(name) || tied_.contains(name) || renamed_.contains(name) ||
          name.ends_with("num_batches_tracked"))
        continue;
      if (!tie_shared_table(name)) lacked += name + "\n";
    }
    const auto count = [&](std::string_view op) {
      return std::ranges::count_if(graph_.node(), [&](const onnx::Node& node) { return node.op().ends_with(op); });
    };
    // Another exporter does not say. Few networks of that depth have no norm.
    const bool seems_folded = !is_of_pytorch_ && count("Conv") > 16 && count("Normalization") == 0;
    set_property(*graph_.mutable_property(), kLackedKey, lacked);
    const bool has_lost_norms = lacked.find("running_var") != std::string::npos && count("BatchNormalization") == 0;
    if (has_folded_ || has_lost_norms || seems_folded) set_property(*graph_.mutable_property(), kFoldedKey, "1");
  }

  onnx::Graph& graph_;
  bool is_of_pytorch_;
  bool is_ours_;
  std::map<std::string, WeightRole> declared_;
  std::map<std::string, std::string> placeholders_;  // as they stand among a call's arguments
  std::map<std::string, onnx::Weight*> weights_;
  std::map<std::string, std::vector<Use>> uses_;
  std::set<std::string> tied_;
  std::set<std::string> renamed_;
  size_t copied_bytes_ = 0;
  bool has_folded_ = false;
};

}  // namespace

WeightRole role_of(const onnx::Weight& weight) {
  const auto place = std::ranges::find(kRoleNames, property_of(weight.property(), kRoleKey)) - kRoleNames.begin();
  const WeightRole role = place < std::ssize(kRoleNames) ? static_cast<WeightRole>(place) : WeightRole::kConstant;
  return role == WeightRole::kKept || is_float_weight(weight) ? role : WeightRole::kConstant;
}

void set_role(onnx::Weight& weight, WeightRole role) {
  set_property(*weight.mutable_property(), kRoleKey, std::string(kRoleNames[static_cast<int>(role)]));
}

void annotate_weights(onnx::Model& model) {
  if (std::ranges::count(model.graph().property(), kLackedKey, &onnx::Property::key) == 0) WeightAnnotator{model};
}

}  // namespace mezzo
