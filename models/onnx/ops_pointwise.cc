#include "mezzo/models/onnx/node.h"

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

using Tensors = const std::vector<Tensor>&;

template <class Map>
OnnxOp of_one(Map map) {
  return {[map](NodeCall& call) {
            if constexpr (std::invocable<Map, const Tensor&>) {
              return call[0].with(map(call[0].compact()));
            } else {
              return call[0].with(map(call[0].compact(), call));
            }
          },
          1};
}

OnnxOp of_one_plain(Tensor (*map)(const Tensor&)) { return of_one(map); }

template <class Map>
OnnxValue both(const OnnxValue& a, const OnnxValue& b, Map map) {
  return combine({a, b}, [&](Tensors in) { return map(in[0], in[1]); });
}

template <class Map>
OnnxOp of_two(Map map) {
  return {[map](NodeCall& call) { return both(call[0], call[1], map); }, 2};
}

OnnxOp of_two_plain(Tensor (*map)(const Tensor&, const Tensor&)) { return of_two(map); }

template <class Relation>
OnnxOp comparison(Relation holds) {
  return of_two([holds](const Tensor& a, const Tensor& b) { return holds(a, b).to(DType::kBool); });
}

// A number that floating-point x meets stays a number, so that the op is one that fuses and that patterns know.
template <class Map>
std::optional<OnnxValue> with_number(const OnnxValue& x, const OnnxValue& other, Map map) {
  const std::optional<float> number = other.number();
  if (!number || !is_floating(x.dtype()) || other.dtype() == DType::kBool) return std::nullopt;
  return x.with(map(x.compact(), *number)).expanded(other.shape());
}

OnnxValue add_values(NodeCall& call) {
  for (const size_t side : {0, 1}) {
    if (auto sum = with_number(call[side], call[1 - side],
                               [](const Tensor& x, float number) { return number == 0 ? x : x + number; }))
      return *sum;
  }
  const OnnxValues in = call.narrowed_inputs();
  return both(in[0], in[1], std::plus());
}

OnnxValue subtract_values(NodeCall& call) {
  if (auto rest = with_number(call[0], call[1], std::minus())) return *rest;
  if (auto rest = with_number(call[1], call[0], [](const Tensor& x, float number) { return number - x; })) return *rest;
  const OnnxValues in = call.narrowed_inputs();
  return both(in[0], in[1], std::minus());
}

OnnxValue multiply_values(NodeCall& call) {
  for (const size_t side : {0, 1}) {
    if (auto product = with_number(call[side], call[1 - side],
                                   [](const Tensor& x, float number) { return number == 1 ? x : x * number; }))
      return *product;
  }
  // A gain may be too small for 16 bits.
  const OnnxValues in = call.narrowed_inputs(Dependence::kShapes);
  return both(in[0], in[1], std::multiplies());
}

OnnxValue divide_values(NodeCall& call) {
  if (auto quotient =
          with_number(call[0], call[1], [](const Tensor& x, float number) { return number == 1 ? x : x / number; }))
    return *quotient;
  return both(call[0], call[1], [](const Tensor& a, const Tensor& b) {
    return is_floating(common_type(a.dtype(), b.dtype())) ? a / b : floor_divide(a - fmod(a, b), b);
  });
}

OnnxValue raise_value(NodeCall& call) {
  if (auto power = with_number(call[0], call[1], [](const Tensor& x, float number) { return pow(x, number); }))
    return *power;
  return both(call[0], call[1], [](const Tensor& a, const Tensor& b) {
    return is_floating(a.dtype()) ? pow(a, b) : pow(a, b).to(a.dtype());
  });
}

template <class Map>
OnnxValue folded(const NodeCall& call, Map map) {
  OnnxValue total = call[0];
  const OnnxValues in = call.narrowed_inputs();
  for (size_t i = 1; i < in.size(); ++i) total = both(i == 1 ? in[0] : total, in[i], map);
  return total;
}

OnnxValue clip_value(NodeCall& call) {
  const auto is_fixed = [&](size_t input) { return !call.has(input) || call[input].number(); };
  if (is_floating(call[0].dtype()) && is_fixed(1) && is_fixed(2)) {
    const float high = call.real_at(2, "max", INFINITY);
    const float low = std::min(call.real_at(1, "min", -INFINITY), high);
    return call[0].with(low == 0 && high == 6 ? relu6(call[0].compact()) : clamp(call[0].compact(), low, high));
  }
  const OnnxValue above = call.has(1) ? both(call[0], call[1], maximum) : call[0];
  return call.has(2) ? both(above, call[2], minimum) : above;
}

// The model's precision chooses among the floating-point types.
OnnxValue cast_to(const OnnxValue& x, DType dtype) {
  return x.dtype() == dtype || (is_floating(x.dtype()) && is_floating(dtype))
             ? x
             : x.with(x.compact().to(is_floating(dtype) ? DType::kFloat32 : dtype));
}

OnnxValue cast_value(NodeCall& call) {
  const auto element = static_cast<int32_t>(call.integer("to", 0));
  const std::optional<DType> dtype = dtype_of(element);
  if (!dtype) fail("Mezzo lacks ONNX's type {}", element);
  OnnxValue result = cast_to(call[0], *dtype);
  // These are held in int64, and wrap around here.
  const int bits = element == onnx::i8                            ? 8
                   : element == onnx::i16 || element == onnx::u16 ? 16
                   : element == onnx::u32                         ? 32
                                                                  : 0;
  if (bits == 0) return result;
  const float half = element == onnx::i8 || element == onnx::i16 ? std::ldexp(1.0F, bits - 1) : 0;
  return result.with(
      remainder(result.compact() + half, Tensor::full({}, std::ldexp(1.0F, bits), DType::kInt64, call.device)) - half);
}

Tensor hard_sigmoid_by(const Tensor& x, const NodeCall& call) {
  const float slope = call.real("alpha", 0.2F);
  const float middle = call.real("beta", 0.5F);
  return std::abs(slope * 6 - 1) < 1e-6F && middle == 0.5F ? hard_sigmoid(x) : clamp(x * slope + middle, 0, 1);
}

Tensor is_infinite(const Tensor& x, const NodeCall& call) {
  const Tensor sides = (x >= INFINITY) * (call.flag("detect_positive", true) ? 1 : 0) +
                       (x <= -INFINITY) * (call.flag("detect_negative", true) ? 1 : 0);
  return sides.to(DType::kBool);
}

}  // namespace

OnnxOps pointwise_ops() {
  using X = const Tensor&;
  using Call = const NodeCall&;
  return {
      {"Identity", {[](Call call) { return call[0]; }, 1}},
      {".Detach", of_one([](X x) { return x.detach(); })},
      {"Cast", {cast_value, 1}},
      {"CastLike", {[](Call call) { return cast_to(call[0], call[1].dtype()); }, 2}},

      {"Abs", of_one_plain(abs)},
      {"Cos", of_one_plain(cos)},
      {"Erf", of_one_plain(erf)},
      {"Exp", of_one_plain(exp)},
      {"Floor", of_one_plain(floor)},
      {"HardSwish", of_one_plain(hard_swish)},
      {"Log", of_one_plain(log)},
      {"Not", of_one_plain(logical_not)},
      {"Relu", of_one_plain(relu)},
      {"Round", of_one_plain(round)},
      {".Rsqrt", of_one_plain(rsqrt)},
      {"Sigmoid", of_one_plain(sigmoid)},
      {".Silu", of_one_plain(silu)},
      {"Sin", of_one_plain(sin)},
      {"Softplus", of_one_plain(softplus)},
      {"Sqrt", of_one_plain(sqrt)},
      {"Tanh", of_one_plain(tanh)},
      {"Ceil", of_one([](X x) { return -floor(-x); })},
      {"Cosh", of_one([](X x) { return (exp(x) + exp(-x)) / 2; })},
      {"IsInf", of_one(is_infinite)},
      {"IsNaN", of_one([](X x) { return logical_not(is_equal(x, x)); })},
      {"Mish", of_one([](X x) { return x * tanh(softplus(x)); })},
      {"Neg", of_one([](X x) { return -x; })},
      {"Reciprocal", of_one([](X x) { return pow(x, -1); })},
      {"Sign", of_one([](X x) { return (x > 0).to(x.dtype()) - (x < 0).to(x.dtype()); })},
      {"Sinh", of_one([](X x) { return tanh(x) * (exp(x) + exp(-x)) / 2; })},
      {"Softsign", of_one([](X x) { return x / (abs(x) + 1); })},
      {"Tan", of_one([](X x) { return sin(x) / cos(x); })},
      {"Celu", of_one([](X x, Call call) { return elu(x / call.real("alpha", 1)) * call.real("alpha", 1); })},
      {"Elu", of_one([](X x, Call call) { return elu(x, call.real("alpha", 1)); })},
      {"Gelu", of_one([](X x, Call call) {
         return call.choice("approximate", {"none", "tanh"}) == 0 ? gelu(x) : gelu_tanh(x);
       })},
      {"HardSigmoid", of_one(hard_sigmoid_by)},
      {"LeakyRelu", of_one([](X x, Call call) { return leaky_relu(x, call.real("alpha", 0.01F)); })},
      {"Selu", of_one([](X x, Call call) {
         return elu(x, call.real("alpha", 1.67326324F)) * call.real("gamma", 1.05070099F);
       })},
      {"Swish", of_one([](X x, Call call) {
         return call.real("alpha", 1) == 1 ? silu(x) : x * sigmoid(x * call.real("alpha", 1));
       })},
      {"ThresholdedRelu", of_one([](X x, Call call) { return where(x > call.real("alpha", 1), x, 0); })},
      {"Clip", {clip_value, 3}},

      {"Add", {add_values, 2}},
      {"Sub", {subtract_values, 2}},
      {"Mul", {multiply_values, 2}},
      {"Div", {divide_values, 2}},
      {"Pow", {raise_value, 2}},
      {"Mod",
       {[](Call call) {
          return both(call[0], call[1], [&](X a, X b) { return call.flag("fmod") ? fmod(a, b) : remainder(a, b); });
        },
        2}},
      {"PRelu",
       of_two([](X x, X slopes) { return is_floating(x.dtype()) ? prelu(x, slopes) : where(x > 0, x, x * slopes); })},
      {"And", of_two_plain(logical_and)},
      {"Or", of_two_plain(logical_or)},
      {"Xor", of_two_plain(logical_xor)},
      {"Equal", comparison(is_equal)},
      {"Greater", comparison(std::greater())},
      {"GreaterOrEqual", comparison(std::greater_equal())},
      {"Less", comparison(std::less())},
      {"LessOrEqual", comparison(std::less_equal())},
      {"Max", {[](Call call) { return folded(call, maximum); }, kAnyCount}},
      {"Min", {[](Call call) { return folded(call, minimum); }, kAnyCount}},
      {"Sum", {[](Call call) { return folded(call, std::plus()); }, kAnyCount}},
      {"Mean",
       {[](Call call) {
          const OnnxValue total = folded(call, std::plus());
          return total.with(total.compact() / static_cast<float>(call.inputs.size()));
        },
        kAnyCount}},
      {"Where",
       {[](Call call) {
          require(call.has(2), "it needs three inputs");
          const bool fills_first = call[1].number() == -INFINITY;
          const bool hides = fills_first || call[2].number() == -INFINITY;
          return combine(call.narrowed_inputs(), [&](Tensors in) {
            if (!hides || in[fills_first ? 1 : 2].numel() > 1) return where(in[0], in[1], in[2]);
            return fills_first ? where(logical_not(in[0]), in[2], -INFINITY) : where(in[0], in[1], -INFINITY);
          });
        },
        3}},
  };
}

}  // namespace mezzo
