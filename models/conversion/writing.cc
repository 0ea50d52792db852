#include "mezzo/models/conversion/writing.h"

#include <algorithm>

#include "mezzo/framework/runtime/memory/allocation.h"
#include "mezzo/framework/runtime/memory/memory_pool.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/models/onnx/annotations.h"

namespace mezzo {

namespace {

// Also the views that lead from a weight to 16-bit nodes alone, so that the weight is stored in 16 bits.
std::vector<bool> narrow_nodes_of(const PrecisionPlan& plan) {
  const InferenceGraph& net = plan.net;
  std::vector<bool> narrow(net.node_count());
  const auto is_taken_narrow = [&](int value) {
    return std::ranges::count(net.graph.outputs, value) == 0 &&
           std::ranges::all_of(net.readers[value], [&](const InferenceGraph::Use& use) {
             return narrow[use.node] && net.is_operand(use.node, use.input);
           });
  };
  for (int node = net.node_count() - 1; node >= 0; --node) {
    const OnnxNode& own = net.node(node);
    const std::vector operands = net.operands_of(node);
    const std::vector results = net.results_of(node);
    narrow[node] = plan.rounding.is_narrow(node) ||
                   (traits_of(own).is_view && own.dependence < Dependence::kData && plan.ranges.has_run[node] &&
                    may_have_type(own, plan.format.dtype) && !operands.empty() && !results.empty() &&
                    std::ranges::all_of(results, is_taken_narrow) &&
                    std::ranges::all_of(operands, [&](int value) { return plan.fits(value) && !plan.masks[value]; }));
  }
  return narrow;
}

// With no copy in FP32 on the way.
Tensor scaled(const Tensor& values, int exponent, DType type) {
  Tensor result = Tensor::empty(values.shape(), type);
  const Elements from(values);
  const Elements to(result);
  const float factor = std::ldexp(1.0F, exponent);
  parallel_for(values.numel(), Elements::kChunk, [&](int64_t begin, int64_t end) {
    std::vector<float> part = from.read(begin, end - begin);
    for (float& each : part) each *= factor;
    to.write(begin, part);
  });
  return result;
}

onnx::Attribute& renewed_attribute(onnx::Node& node, const std::string& name, onnx::Attribute::Kind kind) {
  const auto found = std::ranges::find(*node.mutable_attribute(), name, &onnx::Attribute::name);
  onnx::Attribute& attribute = found != node.mutable_attribute()->end() ? *found : *node.add_attribute();
  attribute.set_name(name);
  attribute.set_kind(kind);
  return attribute;
}

class ModelWriter {
 public:
  ModelWriter(const PrecisionPlan& plan, onnx::Graph& graph)
      : plan_(plan),
        net_(plan.net),
        given_(net_.source.model.graph()),
        top_(graph),
        narrow_(narrow_nodes_of(plan)),
        written_(net_.value_count()),
        node_names_(net_.node_names.begin(), net_.node_names.end()) {}

  void write() {
    top_.set_name(given_.name().empty() ? "model" : given_.name());
    for (const onnx::Port& port : *top_.mutable_output() = given_.output()) names_.insert(port.name());
    for (size_t i = 0; const onnx::Port* port : net_.graph.input_ports) {
      names_.insert((*top_.add_input() = *port).name());
      made_ports_.insert(port->name());
      written_[net_.graph.inputs[i++]] = {port->name(), port->type().tensor().element()};
    }
    for (int node = 0; node < net_.node_count(); ++node) write_node(node);
    for (size_t i = 0; const onnx::Port& port : given_.output()) {
      const int value = net_.graph.outputs[i++];
      if (!made_ports_.insert(port.name()).second) continue;
      const int32_t element = net_.is_float(value) && port.type().has_tensor() ? port.type().tensor().element() : 0;
      const std::string own = name_in(top_, value, written_[value].name.empty() ? element : written_[value].element);
      const bool casts = element != 0 && !written_[value].name.empty() && element != written_[value].element;
      onnx::Node& last = add_node(top_, casts ? "Cast" : "Identity", {own}, port.name());
      if (casts) set_integer(last, "to", element);
    }
  }

 private:
  struct Written {
    std::string name;
    int32_t element = 0;
    int constant = -1;  // that it is a cast of
  };

  onnx::Node& add_node(onnx::Graph& graph, const std::string& op, const std::vector<std::string>& inputs,
                       const std::string& output) {
    onnx::Node& node = add_onnx_node(graph, op, inputs, output, "");
    node.clear_property();
    node.set_name(take_name(node_names_, output));
    return node;
  }

  static std::string_view suffix_of(int32_t element) {
    return element == onnx::fp16 ? "_fp16" : element == onnx::bf16 ? "_bf16" : "_fp32";
  }

  std::string add_weight(const std::string& name, int32_t element, const Tensor& values) {
    onnx::Weight& weight = *top_.add_weight();
    weight.set_name(take_name(names_, name));
    weight.set_element(element);
    set_values(weight, values);
    return weight.name();
  }

  std::string constant_as(int value, int32_t element) {
    const int exponent = plan_.rounding.exponents[value];
    if (!net_.is_float(value) || element == 0) element = net_.graph.elements[value];
    std::string& name = constants_[{net_.originals[value], exponent, element}];
    if (!name.empty()) return name;
    const Tensor values = net_.graph.fixed[value].plain();
    return name = add_weight(net_.graph.names[value], element,
                             exponent == 0 ? values : scaled(values, exponent, half_type_of(element)));
  }

  // As that type if it is a float, unless that is 0.
  std::string name_in(onnx::Graph& graph, int value, int32_t element) {
    const Written& own = written_[value];
    if (own.name.empty()) return constant_as(own.constant >= 0 ? own.constant : value, element);
    if (!net_.is_float(value) || element == 0 || element == own.element) return own.name;
    std::string& cast = casts_[{&graph, own.name, element}];
    if (cast.empty())
      set_integer(
          add_node(graph, "Cast", {own.name}, cast = take_name(names_, own.name + std::string(suffix_of(element)))),
          "to", element);
    return cast;
  }

  std::string raised_mask(onnx::Graph& graph, int node) {
    const std::string mask = name_in(graph, net_.node(node).inputs[3], onnx::fp32);
    std::string& raised = masks_[{&graph, mask}];
    if (!raised.empty()) return raised;
    const std::string floor = add_weight("mask_floor", onnx::fp32, Tensor::full({}, plan_.rounding.mask_floors[node]));
    const std::string wide = add_node(graph, "Max", {mask, floor}, take_name(names_, mask + "_raised")).output(0);
    set_integer(add_node(graph, "Cast", {wide},
                         raised = take_name(names_, wide + std::string(suffix_of(plan_.format.element)))),
                "to", plan_.format.element);
    return raised;
  }

  // An output of the model keeps its name if it has the type too.
  std::string result_name(int value, const std::string& given, int32_t element, bool is_at_top) {
    for (size_t i = 0; const onnx::Port& port : given_.output()) {
      const bool has_type =
          !net_.is_float(value) || !port.type().has_tensor() || port.type().tensor().element() == element;
      if (net_.graph.outputs[i++] == value && is_at_top && has_type && made_ports_.insert(port.name()).second)
        return port.name();
    }
    return given.empty() ? ""
                         : take_name(names_, names_.contains(given) ? given + std::string(suffix_of(element)) : given);
  }

  void write_branches(const OnnxNode& own, onnx::Node& node) {
    node.clear_attribute();
    for (size_t input = 1; const bool branch : {true, false}) {
      onnx::Graph& graph = branches_[{own.written, branch}];
      graph.set_name(branch ? "then_branch" : "else_branch");
      for (size_t i = 0; i < own.outputs.size(); ++i) {
        const std::string result = name_in(graph, own.inputs[input++], onnx::fp32);
        graph.add_output()->set_name(add_node(graph, "Identity", {result}, take_name(names_, result)).output(0));
      }
      renewed_attribute(node, graph.name(), onnx::Attribute::one_graph).mutable_graph()->Swap(&graph);
    }
  }

  void set_attributes(int place, onnx::Node& node) const {
    const OnnxNode& own = net_.node(place);
    const Scaling scaling = traits_of(own).scaling;
    if ((scaling == Scaling::kNorm || scaling == Scaling::kBatchNorm) && own.op != "LpNormalization" &&
        plan_.rounding.exponents[own.inputs[0]] != 0) {
      const float epsilon = own.attribute("epsilon") != nullptr ? own.attribute("epsilon")->real() : 1e-5F;
      renewed_attribute(node, "epsilon", onnx::Attribute::one_float)
          .set_real(std::ldexp(epsilon, 2 * plan_.rounding.exponents[own.inputs[0]]));
    }
    if (!net_.is_float(own.outputs[0])) return;
    if (own.op.starts_with("Cast")) node.set_op("Cast");
    if (own.op.starts_with("Cast") || own.op.starts_with("Random") || own.op == "SequenceEmpty")
      renewed_attribute(node, own.op.starts_with("Cast") ? "to" : "dtype", onnx::Attribute::one_integer)
          .set_integer(onnx::fp32);
    if (own.op != "ConstantOfShape" || own.attribute("value") == nullptr) return;
    onnx::Weight& value = *renewed_attribute(node, "value", onnx::Attribute::one_tensor).mutable_tensor();
    value.set_element(onnx::fp32);
    set_values(value, values_of(own.attribute("value")->tensor()));
  }

  void write_node(int place) {
    const OnnxNode& own = net_.node(place);
    if (own.written->op() == "If" && own.op != "If") return;  // its branch's copy of the condition
    if (own.op.starts_with("Cast") && net_.is_operand(place, 0) && net_.is_float(own.outputs[0])) {
      written_[own.outputs[0]] =
          net_.is_constant(own.inputs[0]) ? Written{.constant = own.inputs[0]} : written_[own.inputs[0]];
      return;
    }
    onnx::Graph& graph =
        own.condition < 0 ? top_ : branches_[{net_.node(net_.makers[own.condition]).written, own.branch}];
    const int32_t element = narrow_[place] ? plan_.format.element : onnx::fp32;
    onnx::Node node = *own.written;
    node.set_name(net_.node_names[place]);
    node.clear_input();
    set_attributes(place, node);
    if (own.op == "If") write_branches(own, node);
    for (size_t i = 0; i < (own.op == "If" || node.op() == "Cast" ? 1 : own.inputs.size()); ++i) {
      const int value = own.inputs[i];
      const bool is_raised = i == 3 && narrow_[place] && std::isfinite(plan_.rounding.mask_floors[place]);
      node.add_input(value < 0   ? ""
                     : is_raised ? raised_mask(graph, place)
                                 : name_in(graph, value,
                                           net_.is_operand(place, i)  ? element
                                           : own.reads_elements_of(i) ? onnx::fp32
                                                                      : 0));
    }
    for (int i = 0; const int value : own.outputs) {
      node.set_output(i, result_name(value, node.output(i), element, own.condition < 0));
      if (value >= 0) written_[value] = {node.output(i), element};
      ++i;
    }
    graph.add_node()->Swap(&node);
  }

  const PrecisionPlan& plan_;
  const InferenceGraph& net_;
  const onnx::Graph& given_;
  onnx::Graph& top_;
  std::vector<bool> narrow_;
  std::vector<Written> written_;  // for each value; a constant has no name until it is read
  std::set<std::string> node_names_;
  std::set<std::string> names_;
  std::set<std::string> made_ports_;
  std::map<std::tuple<int, int, int32_t>, std::string> constants_;
  std::map<std::tuple<const onnx::Graph*, std::string, int32_t>, std::string> casts_;
  std::map<std::pair<const onnx::Graph*, std::string>, std::string> masks_;
  std::map<std::pair<const onnx::Node*, bool>, onnx::Graph> branches_;
};

}  // namespace

onnx::Model mixed_precision_model(const PrecisionPlan& plan) {
  constexpr int64_t kWithoutListedWeights = 4;
  const onnx::Model& given = plan.net.source.model;
  onnx::Model model;
  model.set_ir_version(std::max(given.ir_version(), kWithoutListedWeights));
  model.set_producer(given.producer());
  model.add_operator_set()->set_version(plan.net.graph.opset);
  *model.mutable_property() = given.property();
  // The pool would keep blocks of the weights' sizes.
  current_pool(Device::cpu())->release_unused();
  ModelWriter(plan, *model.mutable_graph()).write();
  current_pool(Device::cpu())->release_unused();
  return model;
}

}  // namespace mezzo
