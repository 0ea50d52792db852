// How each op is written in ONNX.

#include <bit>
#include <numbers>
#include <numeric>
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/export/onnx_file.h"
#include "mezzo/framework/export/onnx_graph.h"
#include "mezzo/framework/kernels/rules.h"

namespace mezzo {
namespace {

using Name = OnnxGraph::Name;
// Empty for a node whose attributes ONNX has no form for.
using Written = std::optional<OnnxGraph::Value>;

Name of_one_value(OnnxGraph& graph, const OpNode& node, const Name& x) {
  const auto with = [&](const char* op, const Name& a, float b) { return graph.add(op, {a, graph.number(b)}); };
  const auto times_x = [&](const Name& gate) { return graph.add("Mul", {x, gate}); };
  const auto hard_sigmoid = [&] { return graph.add("HardSigmoid", {x}, {{"alpha", 1.0F / 6}, {"beta", 0.5F}}); };
  switch (const Op op = parse_op(node.op)) {
    case Op::kGelu:
      return with("Mul", times_x(with("Add", graph.add("Erf", {with("Div", x, std::numbers::sqrt2_v<float>)}), 1)),
                  0.5F);
    case Op::kGeluTanh:
      return times_x(graph.add("Sigmoid", {times_x(with("Add", with("Mul", times_x(x), kGeluCubic), kGeluLinear))}));
    case Op::kSilu:
      return times_x(graph.add("Sigmoid", {x}));
    case Op::kRsqrt:
      return graph.add("Reciprocal", {graph.add("Sqrt", {x})});
    case Op::kClamp:
      return graph.add("Clip", {x, graph.number(node.get<float>("b")), graph.number(node.get<float>("c"))});
    case Op::kRelu6:
      return graph.add("Clip", {x, graph.number(0), graph.number(6)});
    case Op::kLeakyRelu:
      return graph.add("LeakyRelu", {x}, {{"alpha", node.get<float>("b")}});
    case Op::kElu:
      return graph.add("Elu", {x}, {{"alpha", node.get<float>("b")}});
    case Op::kHardSwish:
      return times_x(hard_sigmoid());
    case Op::kHardSigmoid:
      return hard_sigmoid();
    default:
      static const std::map<Op, std::string> kNames = {
          {Op::kRelu, "Relu"},        {Op::kSigmoid, "Sigmoid"}, {Op::kTanh, "Tanh"},   {Op::kExp, "Exp"},
          {Op::kLog, "Log"},          {Op::kSqrt, "Sqrt"},       {Op::kAbs, "Abs"},     {Op::kErf, "Erf"},
          {Op::kSin, "Sin"},          {Op::kCos, "Cos"},         {Op::kFloor, "Floor"}, {Op::kRound, "Round"},
          {Op::kSoftplus, "Softplus"}};
      return graph.add(kNames.at(op), {x});
  }
}

Written pointwise_form(OnnxGraph& graph, const OpNode& node) {
  static const std::map<Op, std::string> kOfTwo = {
      {Op::kAdd, "Add"},    {Op::kSubtract, "Sub"}, {Op::kMultiply, "Mul"}, {Op::kScale, "Mul"},
      {Op::kDivide, "Div"}, {Op::kPow, "Pow"},      {Op::kMaximum, "Max"},  {Op::kMinimum, "Min"}};
  const Op op = parse_op(node.op);
  const std::vector<Tensor>& in = node.inputs;
  const bool turned =
      node.outputs[0].rank() == 4 && (graph.was_made_channels_first(in[0]) || graph.was_made_channels_first(in[1]));
  const auto of = [&](const Tensor& x) { return turned ? graph.channels_first(x) : graph.of(x); };
  const Name a = of(in[0]);
  if (!in[1].defined() && !kOfTwo.contains(op)) return {{of_one_value(graph, node, a), turned}};
  const Name b = in[1].defined() ? of(in[1]) : graph.number(node.get<float>("b"));
  switch (op) {
    case Op::kWhere:
      return {{graph.add("Where", {graph.cast(of(in[2]), onnx::boolean), a, b}), turned}};
    case Op::kCompare:
      return {{graph.cast(graph.add(std::array{"Less", "LessOrEqual", "Equal"}[static_cast<int>(node.get<float>("c"))],
                                    {a, b}),
                          onnx::fp32),
               turned}};
    case Op::kMse:
      return {{graph.add("Pow", {graph.add("Sub", {a, b}), graph.number(2)}), turned}};
    case Op::kBinaryCrossEntropy:
      return {{graph.add("Sub", {graph.add("Softplus", {a}), graph.add("Mul", {a, b})}), turned}};
    default:
      return {{graph.add(kOfTwo.at(op), {a, b}), turned}};
  }
}

// Of those that are defined, as they are.
std::vector<Name> inputs_of(OnnxGraph& graph, const OpNode& node, size_t first = 0) {
  std::vector<Name> names;
  for (size_t i = first; i < node.inputs.size(); ++i) {
    if (node.inputs[i].defined()) names.push_back(graph.of(node.inputs[i]));
  }
  return names;
}

// All floating point is FP32 in the file.
Written cast_form(OnnxGraph& graph, const OpNode& node) {
  const Tensor& x = node.inputs[0];
  if (const DType to = node.outputs[0].dtype(); !is_floating(x.dtype()) || !is_floating(to))
    return graph.cast(graph.of(x), element_of(to));
  return graph.was_made_channels_first(x) ? OnnxGraph::Value(graph.channels_first(x), true) : graph.of(x);
}

// In the order of IntegerOp.
Written integer_form(OnnxGraph& graph, const OpNode& node) {
  constexpr std::array kOps = {"Add", "Sub",   "Mul",  "Div",         "Mod",   "Mod", "Pow", "Max",
                               "Min", "Where", "Less", "LessOrEqual", "Equal", "And", "Or",  "Xor"};
  const int64_t number = node.get<int64_t>("op");
  const std::string op = kOps.at(number);
  const auto operand = [&](size_t i) {
    return graph.cast(graph.of(node.inputs[i]), i == 2 || number >= 13 ? onnx::boolean : onnx::i64);
  };
  std::vector inputs = {operand(0), operand(1)};
  if (op == "Where") inputs.insert(inputs.begin(), operand(2));
  if (op == "Div") inputs[0] = graph.add("Sub", {inputs[0], graph.add("Mod", inputs)});
  return graph.cast(graph.add(op, inputs, number == 5 ? Attributes{{"fmod", int64_t{1}}} : Attributes()),
                    element_of(node.outputs[0].dtype()));
}

Written scatter_form(OnnxGraph& graph, const OpNode& node) {
  if (node.get<int64_t>("combining") > 1) return std::nullopt;
  return graph.add(node.get<int64_t>("combining") == 0 ? "ScatterElements" : "ScatterElements/add",
                   inputs_of(graph, node), {{"axis", node.get<int64_t>("axis")}});
}

// As a product with the dense matrix of its taps.
Written resample_form(OnnxGraph& graph, const OpNode& node) {
  const Tensor& x = node.inputs[0];
  const auto axis = static_cast<int>(node.get<int64_t>("axis"));
  const int64_t outputs = node.outputs[0].size(axis);
  const auto& taps = node.get<Shape>("taps");
  std::vector<float> matrix(x.size(axis) * outputs);
  for (size_t i = 0; i < taps.size(); i += 3)
    matrix[taps[i + 1] * outputs + taps[i]] += std::bit_cast<float>(static_cast<int32_t>(taps[i + 2]));
  Shape swap(x.rank());
  std::iota(swap.begin(), swap.end(), 0);
  std::swap(swap[axis], swap.back());
  return graph.transpose(graph.add("MatMul", {graph.transpose(graph.of(x), swap),
                                              graph.of(Tensor::from_values(matrix, {x.size(axis), outputs}))}),
                         swap);
}

Written permute_form(OnnxGraph& graph, const OpNode& node) {
  Shape axes = node.get<Shape>("order");
  for (int64_t& axis : axes) axis += axis < 0 ? std::ssize(axes) : 0;
  return graph.transpose(graph.of(node.inputs[0]), axes);
}

Written slice_form(OnnxGraph& graph, const OpNode& node) {
  std::vector inputs = {graph.of(node.inputs[0])};
  for (const char* name : {"begin", "end", "axis"}) inputs.push_back(graph.sizes({node.get<int64_t>(name)}));
  return graph.add("Slice", inputs);
}

Written linear_form(OnnxGraph& graph, const OpNode& node) {
  const std::vector<Name> inputs = inputs_of(graph, node);
  if (node.inputs[0].rank() == 2) return graph.add("Gemm", inputs, {{"transB", int64_t{1}}});
  const Name product = graph.add("MatMul", {inputs[0], graph.transpose(inputs[1], {1, 0})});
  return inputs.size() > 2 ? graph.add("Add", {product, inputs[2]}) : product;
}

Written conv_form(OnnxGraph& graph, const OpNode& node) {
  std::vector inputs = {graph.channels_first(node.inputs[0]), graph.channels_first(node.inputs[1])};
  if (node.inputs[2].defined()) inputs.push_back(graph.of(node.inputs[2]));
  return {{graph.add(node.op == "conv2d" ? "Conv" : "ConvTranspose", inputs, node.attributes), true}};
}

Written pool_form(OnnxGraph& graph, const OpNode& node) {
  Attributes attributes = node.attributes;
  const bool is_mean = node.op == name_of(Op::kAvgPool);
  if (is_mean) attributes["count_include_pad"] = int64_t{1};
  return {{graph.add(is_mean ? "AveragePool" : "MaxPool", {graph.channels_first(node.inputs[0])}, attributes), true}};
}

Written batch_norm_form(OnnxGraph& graph, const OpNode& node) {
  if (node.get<int64_t>("training") != 0) return std::nullopt;
  const Tensor& x = node.inputs[0];
  const bool is_image = x.rank() == 4;
  const Name rows =
      is_image ? graph.channels_first(x) : graph.reshape(graph.of(x), {x.numel() / x.size(-1), x.size(-1)});
  std::vector<Name> inputs = inputs_of(graph, node, 1);
  inputs.insert(inputs.begin(), rows);
  const Name y = graph.add("BatchNormalization", inputs, {{"epsilon", node.get<float>("epsilon")}});
  return {{is_image ? y : graph.reshape(y, x.shape()), is_image}};
}

Written reduction_form(OnnxGraph& graph, const OpNode& node) {
  const Op op = parse_op(node.op);
  std::vector inputs = {graph.of(node.inputs[0])};
  if (!is_floating(node.inputs[0].dtype())) inputs[0] = graph.cast(inputs[0], element_of(node.outputs[0].dtype()));
  Attributes attributes = {{"keepdims", int64_t{0}}};
  if (node.attributes.contains("axis")) {
    const Shape axes{node.get<int64_t>("axis")};
    attributes["keepdims"] = node.get<int64_t>("keepdims");
    if (op == Op::kSum) inputs.push_back(graph.sizes(axes));
    if (op != Op::kSum) attributes["axes"] = axes;
  }
  return graph.add(op == Op::kSum ? "ReduceSum" : op == Op::kMean ? "ReduceMean" : "ReduceMax", inputs, attributes);
}

Name over_root_mean_square(OnnxGraph& graph, const Name& x, const Shape& axes, const OpNode& node) {
  const Name squares = graph.add("ReduceMean", {graph.add("Mul", {x, x})}, {{"axes", axes}});
  return graph.add("Div",
                   {x, graph.add("Sqrt", {graph.add("Add", {squares, graph.number(node.get<float>("epsilon"))})})});
}

Name with_weight_and_bias(OnnxGraph& graph, Name x, const OpNode& node) {
  if (node.inputs[1].defined()) x = graph.add("Mul", {x, graph.of(node.inputs[1])});
  return node.inputs[2].defined() ? graph.add("Add", {x, graph.of(node.inputs[2])}) : x;
}

Written row_norm_form(OnnxGraph& graph, const OpNode& node) {
  const std::vector<Tensor>& in = node.inputs;
  const Name x = graph.of(in[0]);
  if (node.op == name_of(Op::kRmsNorm))
    return with_weight_and_bias(graph, over_root_mean_square(graph, x, {-1}, node), node);
  if (node.op == name_of(Op::kL2Normalize)) {
    const Name length = graph.add("ReduceL2", {x}, {{"axes", Shape{-1}}});
    return graph.add("Div", {x, graph.add("Max", {length, graph.number(node.get<float>("epsilon"))})});
  }
  std::vector inputs = {x, graph.of(in[1].defined() ? in[1] : Tensor::full({in[0].size(-1)}, 1))};
  if (in[2].defined()) inputs.push_back(graph.of(in[2]));
  return graph.add("LayerNormalization", inputs, node.attributes);
}

Written group_norm_form(OnnxGraph& graph, const OpNode& node) {
  const Tensor& input = node.inputs[0];
  const int64_t channels = input.size(-1);
  const int64_t groups = node.get<int64_t>("groups");
  const Name x = graph.reshape(graph.of(input),
                               {input.size(0), input.numel() / input.size(0) / channels, groups, channels / groups});
  const Name centred = graph.add("Sub", {x, graph.add("ReduceMean", {x}, {{"axes", Shape{1, 3}}})});
  return with_weight_and_bias(graph, graph.reshape(over_root_mean_square(graph, centred, {1, 3}, node), input.shape()),
                              node);
}

// `hidden` is empty, or true where a position is hidden already. With a mask, a row that is hidden throughout gives
// zeros.
Name softmax_under(OnnxGraph& graph, const OpNode& node, Name scores, const Tensor& mask, Name hidden = "") {
  if (mask.defined()) {
    const Name masked = graph.add("LessOrEqual", {graph.of(mask), graph.number(node.get<float>("masked"))});
    hidden = hidden.empty() ? masked : graph.add("Or", {hidden, masked});
    scores = graph.add("Add", {scores, graph.of(mask)});
  }
  if (!hidden.empty())
    scores = graph.add("Where", {hidden, graph.number(std::numeric_limits<float>::lowest()), scores});
  const Name weights = graph.add("Softmax", {scores});
  return mask.defined() ? graph.add("Where", {hidden, graph.number(0), weights}) : weights;
}

Written attention_form(OnnxGraph& graph, const OpNode& node) {
  if (node.attributes.contains("probability") || node.inputs[4].defined()) return std::nullopt;
  const Tensor& queries = node.inputs[0];
  const Tensor& keys = node.inputs[1];
  const auto places = [&](const Shape& shape, int64_t first) {
    std::vector<float> numbers(shape[0] * shape[1]);
    std::iota(numbers.begin(), numbers.end(), static_cast<float>(first));
    return graph.of(Tensor::from_values(numbers, shape));
  };
  const auto with_all_heads = [&](const Tensor& x) {
    Shape heads(queries.size(1));
    for (int64_t head = 0; head < queries.size(1); ++head) heads[head] = head * x.size(1) / queries.size(1);
    return x.size(1) == queries.size(1)
               ? graph.of(x)
               : graph.add("Gather", {graph.of(x), graph.sizes(heads)}, {{"axis", int64_t{1}}});
  };
  const Name scaled = graph.add("Mul", {graph.of(queries), graph.number(node.get<float>("scale"))});
  const Name scores = graph.add("MatMul", {scaled, graph.transpose(with_all_heads(keys), {0, 1, 3, 2})});
  const int64_t diagonal = node.get<int64_t>("lower_right") != 0 ? keys.size(2) - queries.size(2) : 0;
  const Name later = node.get<int64_t>("causal") == 0
                         ? ""
                         : graph.add("Less", {places({queries.size(2), 1}, diagonal), places({1, keys.size(2)}, 0)});
  const Tensor mask = node.inputs[3].defined() || diagonal >= 0 ? node.inputs[3] : Tensor::zeros({});
  return graph.add("MatMul", {softmax_under(graph, node, scores, mask, later), with_all_heads(node.inputs[2])});
}

// Its inputs are x, the weights of the input and of the hidden state, the bias, and the first hidden state and cell.
Written lstm_form(OnnxGraph& graph, const OpNode& node) {
  const std::vector<Tensor>& in = node.inputs;
  const int64_t hidden = in[2].size(1);
  // ONNX's gates are input, output, forget and cell.
  const auto reordered = [&](const Tensor& weight, const Shape& shape) {
    return graph.reshape(graph.add("Gather", {graph.reshape(graph.of(weight), {4, -1}), graph.sizes({0, 3, 1, 2})}),
                         shape);
  };
  const auto state = [&](const Tensor& given) {
    return given.defined() ? graph.reshape(graph.of(given), {1, in[0].size(0), hidden}) : "";
  };
  const Name biases = !in[3].defined()
                          ? ""
                          : graph.add("Concat", {reordered(in[3], {1, -1}), graph.of(Tensor::zeros({1, 4 * hidden}))},
                                      {{"axis", int64_t{1}}});
  const std::vector<Name> outputs =
      graph.add_with_outputs(3, "LSTM",
                             {graph.transpose(graph.of(in[0]), {1, 0, 2}), reordered(in[1], {1, 4 * hidden, -1}),
                              reordered(in[2], {1, 4 * hidden, -1}), biases, "", state(in[4]), state(in[5])},
                             {{"hidden_size", hidden}});
  for (const size_t i : {1, 2}) graph.bind(node.outputs[i], graph.reshape(outputs[i], node.outputs[i].shape()));
  return graph.reshape(graph.transpose(outputs[0], {2, 0, 1, 3}), node.outputs[0].shape());
}

using Form = Written (*)(OnnxGraph&, const OpNode&);

// Pointwise ops have their rule's attributes, and no row here.
const std::map<std::string_view, Form>& forms() {
  using Graph = OnnxGraph&;
  using Node = const OpNode&;
  static const std::map<std::string_view, Form> all = {
      {"cast", cast_form},
      {"reshape", [](Graph g, Node n) -> Written { return g.reshape(g.of(n.inputs[0]), n.outputs[0].shape()); }},
      {"permute", permute_form},
      {"slice", slice_form},
      {"concatenate", [](Graph g, Node n) -> Written { return g.add("Concat", inputs_of(g, n), n.attributes); }},
      {"expand",
       [](Graph g, Node n) -> Written { return g.add("Expand", {g.of(n.inputs[0]), g.sizes(n.outputs[0].shape())}); }},
      {"matmul", [](Graph g, Node n) -> Written { return g.add("MatMul", inputs_of(g, n)); }},
      {"linear", linear_form},
      {"embedding", [](Graph g, Node n) -> Written { return g.add("Gather", {g.of(n.inputs[1]), g.of(n.inputs[0])}); }},
      {"conv2d", conv_form},
      {"conv_transpose2d", conv_form},
      {"integer", integer_form},
      {"index_select", [](Graph g, Node n) -> Written { return g.add("Gather", inputs_of(g, n), n.attributes); }},
      {"gather", [](Graph g, Node n) -> Written { return g.add("GatherElements", inputs_of(g, n), n.attributes); }},
      {"scatter", scatter_form},
      {"resample", resample_form},
      {"cumsum",
       [](Graph g, Node n) -> Written {
         const Name x = g.cast(g.of(n.inputs[0]), element_of(n.outputs[0].dtype()));
         return g.add("CumSum", {x, g.reshape(g.sizes({n.get<int64_t>("axis")}), {})});
       }},
      {"argsort",
       [](Graph g, Node n) -> Written {
         return g.add_with_outputs(2, "TopK", {g.of(n.inputs[0]), g.sizes({n.inputs[0].size(-1)})}, n.attributes)[1];
       }},
      {"max_pool", pool_form},
      {"avg_pool", pool_form},
      {"global_avg_pool",
       [](Graph g, Node n) -> Written {
         return g.add("Flatten", {g.add("GlobalAveragePool", {g.channels_first(n.inputs[0])})});
       }},
      {"batch_norm", batch_norm_form},
      {"layer_norm", row_norm_form},
      {"rms_norm", row_norm_form},
      {"l2_normalize", row_norm_form},
      {"group_norm", group_norm_form},
      {"sum", reduction_form},
      {"mean", reduction_form},
      {"max", reduction_form},
      {"argmax",
       [](Graph g, Node n) -> Written { return g.cast(g.add("ArgMax", inputs_of(g, n), n.attributes), onnx::i32); }},
      {"softmax", [](Graph g, Node n) -> Written { return g.add("Softmax", inputs_of(g, n)); }},
      {"log_softmax", [](Graph g, Node n) -> Written { return g.add("LogSoftmax", inputs_of(g, n)); }},
      {"masked_softmax",
       [](Graph g, Node n) -> Written { return softmax_under(g, n, g.of(n.inputs[0]), n.inputs[1]); }},
      {"attention", attention_form},
      {"lstm", lstm_form}};
  return all;
}

}  // namespace

bool add_form(OnnxGraph& graph, const OpNode& node) {
  const auto found = forms().find(node.op);
  const Form form = found != forms().end() ? found->second : node.attributes.contains("b") ? pointwise_form : nullptr;
  const Written value = form != nullptr ? form(graph, node) : std::nullopt;
  if (value) graph.bind(node.outputs[0], *value);
  return value.has_value();
}

}  // namespace mezzo
