#include "mezzo/models/onnx/functions.h"

#include <map>

#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {

namespace {

class Inliner {
 public:
  explicit Inliner(onnx::Model& model) {
    for (onnx::Function& function : *model.mutable_function())
      functions_[{function.domain(), function.name(), function.overload()}].Swap(&function);
    model.clear_function();
  }

  void expand(onnx::Graph& graph, int depth) {
    Nodes given;
    given.Swap(graph.mutable_node());
    for (onnx::Node& node : given) append(std::move(node), *graph.mutable_node(), depth);
  }

 private:
  using Nodes = google::protobuf::RepeatedPtrField<onnx::Node>;

  struct Call {
    const onnx::Node& node;
    const onnx::Function& function;
    std::string prefix;
    std::map<std::string, std::string> names;  // of its inputs and outputs

    void rename(std::string& name) const {
      name = name.empty() ? "" : names.contains(name) ? names.at(name) : prefix + name;
    }
  };

  void append(onnx::Node node, Nodes& into, int depth) {
    constexpr size_t kMostBytes = 1 << 29;
    require(depth <= kDeepestNesting, "its functions and branches are nested over {} deep, or a function calls itself",
            kDeepestNesting);
    require(++count_ <= kMostNodes, "it has over {} nodes", kMostNodes);
    const auto found = functions_.find({node.domain(), node.op(), node.overload()});
    if (found == functions_.end()) {
      for (onnx::Attribute& attribute : *node.mutable_attribute()) {
        if (attribute.has_graph()) expand(*attribute.mutable_graph(), depth + 1);
      }
      return into.Add(std::move(node));
    }
    const onnx::Function& function = found->second;
    require(node.input_size() <= function.input_size() && node.output_size() <= function.output_size(),
            "a call of the function {:?} has too many inputs or outputs", function.name());
    Call call{node, function, fmt::format("/call_{}/", count_)};
    for (int i = 0; i < function.input_size(); ++i)
      call.names[function.input(i)] = i < node.input_size() ? node.input(i) : "";
    for (int i = 0; i < node.output_size(); ++i) {
      if (!node.output(i).empty()) call.names.try_emplace(function.output(i), node.output(i));
    }
    for (onnx::Node inner : function.node()) {
      bind(inner, call);
      if (inner.property().empty()) *inner.mutable_property() = node.property();
      inner.set_name(node.name().empty() ? "" : node.name() + "/" + inner.op());
      require((bytes_ += inner.ByteSizeLong()) <= kMostBytes, "its functions would fill the memory");
      append(std::move(inner), into, depth + 1);
    }
  }

  static void bind(onnx::Node& node, const Call& call) {
    for (auto* names : {node.mutable_input(), node.mutable_output()}) {
      for (std::string& name : *names) call.rename(name);
    }
    google::protobuf::RepeatedPtrField<onnx::Attribute> given;
    given.Swap(node.mutable_attribute());
    for (onnx::Attribute& attribute : given) {
      if (attribute.has_graph()) bind(*attribute.mutable_graph(), call);
      const onnx::Attribute* value = attribute.reference().empty() ? &attribute : nullptr;
      for (const auto* among : {&call.node.attribute(), &call.function.default_attribute()}) {
        const auto found = std::ranges::find(*among, attribute.reference(), &onnx::Attribute::name);
        if (value == nullptr && found != among->end()) value = &*found;
      }
      if (value != nullptr) (*node.add_attribute() = *value).set_name(attribute.name());
    }
  }

  static void bind(onnx::Graph& graph, const Call& call) {
    for (onnx::Weight& weight : *graph.mutable_weight()) call.rename(*weight.mutable_name());
    for (auto* ports : {graph.mutable_input(), graph.mutable_output()}) {
      for (onnx::Port& port : *ports) call.rename(*port.mutable_name());
    }
    graph.clear_inner_value();
    for (onnx::Node& node : *graph.mutable_node()) bind(node, call);
  }

  std::map<std::array<std::string, 3>, onnx::Function> functions_;
  int64_t count_ = 0;
  size_t bytes_ = 0;
};

}  // namespace

void inline_functions(onnx::Model& model) { Inliner(model).expand(*model.mutable_graph(), 0); }

}  // namespace mezzo
