#include "mezzo/framework/amp/precision.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <tuple>
#include <utility>

#include "mezzo/framework/amp/fp8_sites.h"
#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/work.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

static_assert(std::ranges::all_of(kPrecisionTable,
                                  [](const OpPrecision& row) { return &precision_of(row.op) == &row; }),
              "the table's rows must be in the order of Op");

constexpr std::array<std::string_view, 5> kPrecisionNames = {"fp16", "bf16", "tf32", "fp32", "fp8"};

// Users' rows follow the table's. A deque keeps them in place as it grows.
struct DefinedOps {
  std::mutex mutex;
  std::deque<std::string> names;
  std::deque<OpPrecision> rows{kPrecisionTable.begin(), kPrecisionTable.end()};
};

DefinedOps& defined_ops() {
  static DefinedOps ops;
  return ops;
}

DType widest_type(Op op, const std::vector<Tensor>& inputs) {
  require(!inputs.empty(), "{}: it needs an input", name_of(op));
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

std::pair<std::optional<Precision>, SiteReason> precision_by(const PrecisionPolicy* policy, const OpPrecision& row) {
  if (policy != nullptr && policy->overrides.contains(row.op)) return {policy->overrides.at(row.op), SiteReason::kUser};
  if (row.input == TypeRule::kFloat32) return {Precision::kFp32, SiteReason::kDefault};
  if (policy == nullptr) return {};
  if (policy->every_op && (row.input == TypeRule::kLow || row.output != TypeRule::kFloat32))
    return {policy->mode, SiteReason::kUser};
  return {row.input == TypeRule::kLow ? policy->mode : std::nullopt, SiteReason::kDefault};
}

std::string_view name_of(Precision precision) { return kPrecisionNames[static_cast<size_t>(precision)]; }

Precision parse_precision(std::string_view name) {
  const auto* found = std::ranges::find(kPrecisionNames, name);
  require(found != kPrecisionNames.end(), "'{}' is not a precision; use {}", name, fmt::join(kPrecisionNames, ", "));
  return static_cast<Precision>(found - kPrecisionNames.begin());
}

void require_precision(const Gpu& gpu, Precision precision) {
  require(precision != Precision::kFp8 || gpu.has_tensor_cores(Math::kFp8),
          "fp8 needs compute capability 8.9, and the {} has {:.1f}; use fp16", gpu.name, gpu.capability / 10.0);
  if (precision != Precision::kBf16 && precision != Precision::kTf32) return;
  require(gpu.has_tensor_cores(precision == Precision::kBf16 ? Math::kBf16 : Math::kTf32),
          "{} needs compute capability 8.0, and the {} has {:.1f}; use fp16 or fp32", name_of(precision), gpu.name,
          gpu.capability / 10.0);
}

Op define_op(std::string_view name, TypeRule input, TypeRule output) {
  constexpr size_t kFirstFree = 128;  // the table may grow up to here
  auto& [mutex, names, rows] = defined_ops();
  const std::scoped_lock lock(mutex);
  require(!name.empty() && (output == input || output == TypeRule::kFloat32),
          "define_op: '{}' needs a name, and an output that follows its input or is FP32", name);
  if (const auto found = std::ranges::find(rows, name, &OpPrecision::name); found != rows.end()) {
    require(static_cast<size_t>(found->op) >= kFirstFree && found->input == input && found->output == output,
            "define_op: there is another op named '{}'", name);
    return found->op;
  }
  require(kFirstFree + names.size() < 256, "define_op: at most {} ops can be defined", 256 - kFirstFree);
  const auto op = static_cast<Op>(kFirstFree + names.size());
  return rows.emplace_back(OpPrecision{op, names.emplace_back(name), input, DType::kFloat32, output}).op;
}

const OpPrecision& precision_of_defined(Op op) {
  DefinedOps& ops = defined_ops();
  const std::scoped_lock lock(ops.mutex);
  const auto found = std::ranges::find(ops.rows, op, &OpPrecision::op);
  require(found != ops.rows.end(), "op {} has not been defined", static_cast<int>(op));
  return *found;
}

Op parse_op(std::string_view name) {
  DefinedOps& ops = defined_ops();
  const std::scoped_lock lock(ops.mutex);
  if (const auto found = std::ranges::find(ops.rows, name, &OpPrecision::name); found != ops.rows.end())
    return found->op;
  std::vector<std::string_view> known;
  known.reserve(ops.rows.size());
  for (const OpPrecision& row : ops.rows) known.push_back(row.name);
  fail("'{}' is not an op; use {}", name, fmt::join(known, ", "));
}

PrecisionScope::PrecisionScope(PrecisionPolicy policy)
    : policy_(std::move(policy)), scoped_(thread_context().policy, &policy_) {}

bool& everything_in_fp32() { return thread_context().everything_in_fp32; }

OpTypes types_for(Op op, const std::vector<Tensor>& inputs) {
  Context& context = thread_context();
  const OpPrecision& row = precision_of(op);
  name_work(row.name);
  const DType widest = widest_type(op, inputs);
  Site* site = nullptr;
  if (!context.work.settled) {
    context.site = site = context.sites != nullptr ? &context.sites->site_of(row.name) : nullptr;
    context.op_of_site = row.name;
    context.casts_for_op = true;
  }
  if (context.everything_in_fp32) return {DType::kFloat32, DType::kFloat32, false};

  auto [precision, reason] = precision_by(context.policy, row);
  const bool asks_for_fp8 = precision == Precision::kFp8;
  if (site != nullptr && site->promoted && (precision ? storage_type(*precision) : widest) == DType::kFloat16) {
    precision = site->promoted;
    reason = SiteReason::kPromoted;
  }
  const DType input = precision ? storage_type(*precision) : widest;
  const DType output = row.output == TypeRule::kFloat32 ? DType::kFloat32 : input;
  if (site != nullptr) std::tie(site->input, site->output, site->reason) = std::tuple(input, output, reason);
  if (site != nullptr && input == DType::kFloat16) site->has_taken_fp16 = true;
  if (site != nullptr && !asks_for_fp8) {
    site->fp8 = false;
    site->why_not_fp8.clear();
  } else if (row.input == TypeRule::kLow && std::ranges::count(kFp8Ops, op) == 0) {
    note_fp8_choice(site, "only linear layers and matmuls have an FP8 form");
  }
  return {input, output, precision == Precision::kTf32};
}

}  // namespace mezzo
