#pragma once

#include "mezzo/framework/tensor/any_elements.h"

namespace mezzo {

// The arithmetic of integer and bool tensors. It wraps around, and a division by 0 gives 0.

enum class IntegerOp : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kFloorDivide,
  kRemainder,
  kFmod,
  kPow,
  kMaximum,
  kMinimum,
  kWhere,
  // These give bool.
  kLess,
  kLessOrEqual,
  kEqual,
  kAnd,
  kOr,
  kXor,
};

constexpr int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  auto factor = static_cast<uint64_t>(base);
  for (auto rest = static_cast<uint64_t>(exponent); rest != 0; rest >>= 1, factor *= factor)
    result *= (rest & 1) != 0 ? factor : 1;
  return static_cast<int64_t>(result);
}

constexpr int64_t integer_value(IntegerOp op, int64_t a, int64_t b, bool condition) {
  const auto wrapped = [](int64_t value) { return static_cast<uint64_t>(value); };
  const auto rest = [&] { return b == 0 || b == -1 ? 0 : a % b; };
  const auto rounds_down = [&] { return rest() != 0 && (a < 0) != (b < 0); };
  switch (op) {
    case IntegerOp::kAdd:
      return static_cast<int64_t>(wrapped(a) + wrapped(b));
    case IntegerOp::kSubtract:
      return static_cast<int64_t>(wrapped(a) - wrapped(b));
    case IntegerOp::kMultiply:
      return static_cast<int64_t>(wrapped(a) * wrapped(b));
    case IntegerOp::kFloorDivide:
      return b == 0 || b == -1 ? static_cast<int64_t>(wrapped(a) * wrapped(b)) : a / b - (rounds_down() ? 1 : 0);
    case IntegerOp::kRemainder:
      return rest() + (rounds_down() ? b : 0);
    case IntegerOp::kFmod:
      return rest();
    case IntegerOp::kPow:
      return integer_power(a, b);
    case IntegerOp::kMaximum:
      return a > b ? a : b;
    case IntegerOp::kMinimum:
      return a < b ? a : b;
    case IntegerOp::kWhere:
      return condition ? a : b;
    case IntegerOp::kLess:
      return a < b ? 1 : 0;
    case IntegerOp::kLessOrEqual:
      return a <= b ? 1 : 0;
    case IntegerOp::kEqual:
      return a == b ? 1 : 0;
    case IntegerOp::kAnd:
      return a != 0 && b != 0 ? 1 : 0;
    case IntegerOp::kOr:
      return a != 0 || b != 0 ? 1 : 0;
    default:
      return (a != 0) != (b != 0) ? 1 : 0;
  }
}

struct IntegerPass {
  // One that is shorter than the result repeats.
  struct Operand {
    explicit Operand(const Tensor& tensor) : elements(tensor), count(tensor.numel()) {}
    MEZZO_PORTABLE int64_t at(int64_t i) const { return elements.get<int64_t>(i < count ? i : i % count); }

    AnyElements elements;
    int64_t count;
  };

  MEZZO_PORTABLE void at(int64_t i) const {
    out.set(i, integer_value(op, a.at(i), b.at(i), op == IntegerOp::kWhere && condition.at(i) != 0));
  }

  IntegerOp op;
  Operand a;
  Operand b;
  Operand condition;
  AnyElements out;
  int64_t size;
};

// Neither is floating-point.
Tensor apply_to_integers(IntegerOp op, const Tensor& a, const Tensor& b, const Tensor& condition = {});

}  // namespace mezzo
