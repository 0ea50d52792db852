#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "mezzo/framework/kernels/op.h"
#include "mezzo/framework/runtime/device/hardware.h"
#include "mezzo/framework/runtime/util/scoped.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// TF32 stores FP32 and lets Tensor Cores multiply with a 10-bit mantissa. On the CPU it is FP32.
// FP8 is FP16 but for linear layers and matmuls, which multiply FP8 copies of their operands.
enum class Precision : uint8_t { kFp16, kBf16, kTf32, kFp32, kFp8 };

constexpr DType storage_type(Precision precision) {
  if (precision == Precision::kFp16 || precision == Precision::kFp8) return DType::kFloat16;
  return precision == Precision::kBf16 ? DType::kBFloat16 : DType::kFloat32;
}

// Throws InvalidInput if the GPU lacks the mode.
void require_precision(const Gpu& gpu, Precision precision);

std::string_view name_of(Precision precision);
Precision parse_precision(std::string_view name);

enum class TypeRule : uint8_t {
  kLow,     // the mode's storage type
  kWidest,  // the widest type among the inputs
  kFloat32,
};

struct OpPrecision {
  Op op;
  std::string_view name;
  TypeRule input;
  DType accumulator;
  TypeRule output;
};

inline constexpr auto kPrecisionTable = [] {
  using enum TypeRule;
  constexpr DType kFp32 = DType::kFloat32;
  return std::to_array<OpPrecision>({
      {Op::kConv2d, "conv2d", kLow, kFp32, kLow},
      {Op::kMatmul, "matmul", kLow, kFp32, kLow},
      {Op::kLinear, "linear", kLow, kFp32, kLow},
      {Op::kBatchNorm, "batch_norm", kWidest, kFp32, kWidest},
      {Op::kMaxPool, "max_pool", kWidest, kFp32, kWidest},
      {Op::kAvgPool, "avg_pool", kWidest, kFp32, kWidest},
      {Op::kAdd, "add", kWidest, kFp32, kWidest},
      {Op::kSubtract, "subtract", kWidest, kFp32, kWidest},
      {Op::kMultiply, "multiply", kWidest, kFp32, kWidest},
      {Op::kDivide, "divide", kWidest, kFp32, kWidest},
      {Op::kScale, "scale", kWidest, kFp32, kWidest},
      {Op::kRelu, "relu", kWidest, kFp32, kWidest},
      {Op::kGelu, "gelu", kWidest, kFp32, kWidest},
      {Op::kSilu, "silu", kWidest, kFp32, kWidest},
      {Op::kSigmoid, "sigmoid", kWidest, kFp32, kWidest},
      {Op::kTanh, "tanh", kWidest, kFp32, kWidest},
      {Op::kExp, "exp", kWidest, kFp32, kFloat32},
      {Op::kLog, "log", kWidest, kFp32, kFloat32},
      {Op::kSoftmax, "softmax", kWidest, kFp32, kFloat32},
      {Op::kCrossEntropy, "cross_entropy", kWidest, kFp32, kFloat32},
      {Op::kSum, "sum", kWidest, kFp32, kFloat32},
      {Op::kMean, "mean", kWidest, kFp32, kFloat32},
      {Op::kLayerNorm, "layer_norm", kWidest, kFp32, kWidest},
      {Op::kRmsNorm, "rms_norm", kWidest, kFp32, kWidest},
      {Op::kL2Normalize, "l2_normalize", kWidest, kFp32, kWidest},
      {Op::kAttention, "attention", kLow, kFp32, kLow},
      {Op::kLstm, "lstm", kLow, kFp32, kLow},
      {Op::kEmbedding, "embedding", kLow, kFp32, kLow},
      {Op::kDropout, "dropout", kWidest, kFp32, kWidest},
      {Op::kConcatenate, "concatenate", kWidest, kFp32, kWidest},
      {Op::kMse, "mse", kWidest, kFp32, kFloat32},
      {Op::kBinaryCrossEntropy, "binary_cross_entropy", kWidest, kFp32, kFloat32},
      {Op::kSqrt, "sqrt", kWidest, kFp32, kWidest},
      {Op::kRsqrt, "rsqrt", kWidest, kFp32, kFloat32},
      {Op::kPow, "pow", kWidest, kFp32, kFloat32},
      {Op::kAbs, "abs", kWidest, kFp32, kWidest},
      {Op::kClamp, "clamp", kWidest, kFp32, kWidest},
      {Op::kMaximum, "maximum", kWidest, kFp32, kWidest},
      {Op::kMinimum, "minimum", kWidest, kFp32, kWidest},
      {Op::kCompare, "compare", kWidest, kFp32, kWidest},
      {Op::kWhere, "where", kWidest, kFp32, kWidest},
      {Op::kMax, "max", kWidest, kFp32, kWidest},
      {Op::kLogSoftmax, "log_softmax", kWidest, kFp32, kFloat32},
      {Op::kGeluTanh, "gelu_tanh", kWidest, kFp32, kWidest},
      {Op::kRelu6, "relu6", kWidest, kFp32, kWidest},
      {Op::kLeakyRelu, "leaky_relu", kWidest, kFp32, kWidest},
      {Op::kHardSwish, "hard_swish", kWidest, kFp32, kWidest},
      {Op::kHardSigmoid, "hard_sigmoid", kWidest, kFp32, kWidest},
      {Op::kGroupNorm, "group_norm", kWidest, kFp32, kWidest},
      {Op::kDropPath, "drop_path", kWidest, kFp32, kWidest},
      {Op::kCast, "cast", kWidest, kFp32, kWidest},
      {Op::kErf, "erf", kWidest, kFp32, kWidest},
      {Op::kSin, "sin", kWidest, kFp32, kWidest},
      {Op::kCos, "cos", kWidest, kFp32, kWidest},
      {Op::kFloor, "floor", kWidest, kFp32, kWidest},
      {Op::kRound, "round", kWidest, kFp32, kWidest},
      {Op::kSoftplus, "softplus", kWidest, kFp32, kWidest},
      {Op::kElu, "elu", kWidest, kFp32, kWidest},
  });
}();

// Gives an op of your own a row, for types_for() and for overrides. The same row again gives the same Op.
Op define_op(std::string_view name, TypeRule input, TypeRule output);
const OpPrecision& precision_of_defined(Op op);

constexpr const OpPrecision& precision_of(Op op) {
  const auto row = static_cast<size_t>(op);
  return row < kPrecisionTable.size() ? kPrecisionTable[row] : precision_of_defined(op);
}
constexpr std::string_view name_of(Op op) { return precision_of(op).name; }
Op parse_op(std::string_view name);

struct PrecisionPolicy {
  // With no mode, every op follows the type of its inputs.
  std::optional<Precision> mode;
  // The mode also holds for ops that would follow their inputs. Those forced to FP32 stay so.
  bool every_op = false;
  // These ops take their inputs in the given precision, whatever the table says. A forced FP32 output stays.
  std::map<Op, Precision> overrides;
};

// Within its scope, this thread's ops follow the policy. A Module opens one when it is called.
class [[nodiscard]] PrecisionScope {
 public:
  explicit PrecisionScope(PrecisionPolicy policy);
  explicit PrecisionScope(Precision mode) : PrecisionScope(PrecisionPolicy{.mode = mode}) {}

 private:
  PrecisionPolicy policy_;
  Scoped<const PrecisionPolicy*> scoped_;
};

// While set, this thread ignores every policy and computes in FP32: the reference for the other precisions.
bool& everything_in_fp32();

enum class SiteReason : uint8_t { kDefault, kUser, kPromoted };

// One op in one layer.
struct Site {
  std::string layer;  // empty for the outermost module's own ops, and for the loss
  std::string op;
  // As it last ran.
  DType input = DType::kFloat32;
  DType output = DType::kFloat32;
  SiteReason reason = SiteReason::kDefault;
  bool has_taken_fp16 = false;  // in any call: a layer may run one op several times
  // What it runs in wherever it would take FP16, and the step, from 1, that called for it.
  std::optional<Precision> promoted;
  int64_t promoted_at = 0;
  // Whether it last multiplied in FP8; and if it was asked to and did not, why.
  bool fp8 = false;
  std::string why_not_fp8;
};

struct OpTypes {
  DType input;
  DType output;
  bool tf32;
};

// The types that `op` runs in now. Throws InvalidInput unless the inputs are floating-point and share a device.
OpTypes types_for(Op op, const std::vector<Tensor>& inputs);

// A differentiable change of type. For a parameter it is the low-precision copy, at no cost. In a model, a cast to FP16
// that does not follow from types_for() is a site: once that is promoted or overridden, the value stays wider.
Tensor cast(const Tensor& x, DType dtype);

}  // namespace mezzo
