#include "mezzo/framework/amp/precision.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

static_assert(std::ranges::all_of(kPrecisionTable,
                                  [](const OpPrecision& row) { return &precision_of(row.op) == &row; }),
              "the table's rows must be in the order of Op");

constexpr std::array<std::string_view, 4> kPrecisionNames = {"fp16", "bf16", "tf32", "fp32"};

thread_local PrecisionPolicy current_policy;

DType widest_type(Op op, const std::vector<Tensor>& inputs) {
  const Tensor& first = inputs.front();
  DType widest = first.dtype();
  for (const Tensor& input : inputs) {
    require(is_floating(input.dtype()), "{}: takes floating-point tensors, not {}", name_of(op),
            name_of(input.dtype()));
    require(input.device() == first.device(), "{}: one input is on {} and another on {}", name_of(op),
            first.device().name(), input.device().name());
    if (input.dtype() != widest) widest = DType::kFloat32;  // neither half type holds the other
  }
  return widest;
}

}  // namespace

std::string_view name_of(Precision precision) { return kPrecisionNames[static_cast<size_t>(precision)]; }

Precision parse_precision(std::string_view name) {
  const auto* found = std::ranges::find(kPrecisionNames, name);
  require(found != kPrecisionNames.end(), "'{}' is not a precision; use {}", name, fmt::join(kPrecisionNames, ", "));
  return static_cast<Precision>(found - kPrecisionNames.begin());
}

Op parse_op(std::string_view name) {
  const auto* found = std::ranges::find(kPrecisionTable, name, &OpPrecision::name);
  require(found != kPrecisionTable.end(), "'{}' is not an op; use {}", name,
          fmt::join(kPrecisionTable | std::views::transform(&OpPrecision::name), ", "));
  return found->op;
}

PrecisionScope::PrecisionScope(PrecisionPolicy policy) : scoped_(current_policy, std::move(policy)) {}

bool& everything_in_fp32() {
  thread_local bool forced = false;
  return forced;
}

OpTypes types_for(Op op, const std::vector<Tensor>& inputs) {
  const OpPrecision& row = precision_of(op);
  const DType widest = widest_type(op, inputs);
  const auto types = [&](DType input, bool tf32) {
    return OpTypes{input, row.output == TypeRule::kFloat32 ? DType::kFloat32 : input, tf32};
  };
  const auto types_in = [&](Precision precision) {
    return types(storage_type(precision), precision == Precision::kTf32);
  };
  if (everything_in_fp32()) return types_in(Precision::kFp32);
  const auto& [mode, every_op, overrides] = current_policy;
  if (const auto found = overrides.find(op); found != overrides.end()) return types_in(found->second);
  const bool takes_mode = row.input == TypeRule::kLow || (every_op && row.output != TypeRule::kFloat32);
  return takes_mode && mode ? types_in(*mode) : types(widest, false);
}

Tensor cast(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  require(is_floating(dtype), "cast: {} is not a floating-point type", name_of(dtype));
  const Tensor& copy = x.impl().mirror;
  Tensor result = copy.defined() && copy.dtype() == dtype ? copy.detach() : x.to(dtype);
  if (is_recording(x) && x.impl().node->is_leaf()) {
    // A leaf widens its gradient as it adds it up, so no step back is needed.
    result.impl().node = x.impl().node;
    return result;
  }
  return record("cast", result, {x}, [](Gradients& gradients) { gradients.set(0, gradients.of_output()); });
}

}  // namespace mezzo
