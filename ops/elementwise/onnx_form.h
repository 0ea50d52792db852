#pragma once

#include "mezzo/framework/kernels/map.h"
#include "mezzo/framework/kernels/rules.h"
#include "mezzo/framework/trace/trace.h"

namespace mezzo::onnx_form {

inline Trace::Name of_one_value(Trace& trace, const MapRule& rule, const Trace::Name& x) {
  const auto with = [&](const char* op, const Trace::Name& a, float b) { return trace.add(op, {a, trace.number(b)}); };
  const auto times_x = [&](const Trace::Name& gate) { return trace.add("Mul", {x, gate}); };
  const auto hard_sigmoid = [&] { return trace.add("HardSigmoid", {x}, {{"alpha", 1.0F / 6}, {"beta", 0.5F}}); };
  switch (rule.op) {
    case Op::kGelu:
      return with("Mul", times_x(with("Add", trace.add("Erf", {with("Div", x, std::numbers::sqrt2_v<float>)}), 1)),
                  0.5F);
    case Op::kGeluTanh:
      return times_x(trace.add("Sigmoid", {times_x(with("Add", with("Mul", times_x(x), kGeluCubic), kGeluLinear))}));
    case Op::kSilu:
      return times_x(trace.add("Sigmoid", {x}));
    case Op::kRsqrt:
      return trace.add("Reciprocal", {trace.add("Sqrt", {x})});
    case Op::kClamp:
      return trace.add("Clip", {x, trace.number(rule.b), trace.number(rule.c)});
    case Op::kRelu6:
      return trace.add("Clip", {x, trace.number(0), trace.number(6)});
    case Op::kLeakyRelu:
      return trace.add("LeakyRelu", {x}, {{"alpha", rule.b}});
    case Op::kHardSwish:
      return times_x(hard_sigmoid());
    case Op::kHardSigmoid:
      return hard_sigmoid();
    default:
      static const std::map<Op, std::string> kNames = {
          {Op::kRelu, "Relu"}, {Op::kSigmoid, "Sigmoid"}, {Op::kTanh, "Tanh"}, {Op::kExp, "Exp"},
          {Op::kLog, "Log"},   {Op::kSqrt, "Sqrt"},       {Op::kAbs, "Abs"}};
      return trace.add(kNames.at(rule.op), {x});
  }
}

inline Trace::Value map(Trace& trace, const Tensor& result, const MapRule& rule, const Tensor& first,
                        const Tensor& second, const Tensor& condition) {
  static const std::map<Op, std::string> kOfTwo = {
      {Op::kAdd, "Add"},    {Op::kSubtract, "Sub"}, {Op::kMultiply, "Mul"}, {Op::kScale, "Mul"},
      {Op::kDivide, "Div"}, {Op::kPow, "Pow"},      {Op::kMaximum, "Max"},  {Op::kMinimum, "Min"}};
  const bool turned =
      result.rank() == 4 && (trace.was_made_channels_first(first) || trace.was_made_channels_first(second));
  const auto of = [&](const Tensor& x) { return turned ? trace.channels_first(x) : trace.of(x); };
  const Trace::Name a = of(first);
  if (!second.defined() && !kOfTwo.contains(rule.op)) return {of_one_value(trace, rule, a), turned};
  const Trace::Name b = second.defined() ? of(second) : trace.number(rule.b);
  switch (rule.op) {
    case Op::kWhere:
      return {trace.add("Where", {trace.cast(of(condition), Trace::kBool), a, b}), turned};
    case Op::kCompare:
      return {trace.cast(trace.add(std::array{"Less", "LessOrEqual", "Equal"}[static_cast<int>(rule.c)], {a, b}),
                         Trace::kFloat),
              turned};
    case Op::kMse:
      return {trace.add("Pow", {trace.add("Sub", {a, b}), trace.number(2)}), turned};
    case Op::kBinaryCrossEntropy:
      return {trace.add("Sub", {trace.add("Softplus", {a}), trace.add("Mul", {a, b})}), turned};
    default:
      return {trace.add(kOfTwo.at(rule.op), {a, b}), turned};
  }
}

}  // namespace mezzo::onnx_form
