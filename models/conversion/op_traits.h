#pragma once

#include "mezzo/framework/amp/precision.h"
#include "mezzo/models/onnx/node.h"

namespace mezzo {

// What a power of two on a node's inputs does to its outputs.
enum class Scaling : uint8_t {
  kNone,     // it must not get there
  kSame,     // all have the same one
  kProduct,  // those of the factors multiply, and a bias has the result's
  kQuotient,
  kPower,
  kNorm,  // the input's ends here, if the epsilon follows; the result has that of the weight and the bias
  kBatchNorm,
  kAttention,
};

struct OpTraits {
  // Its row of the precision table.
  Op like = Op::kAdd;
  Scaling scaling = Scaling::kNone;
  // Inputs from this one on are settings. They are never scaled or narrowed.
  size_t operands = kAnyCount;
  // Its results are elements of its inputs.
  bool is_view = false;

  bool is_low() const { return precision_of(like).input == TypeRule::kLow; }
  bool is_forced_wide() const { return precision_of(like).output == TypeRule::kFloat32; }
};

const OpTraits& traits_of(const OnnxNode& node);
// Whether ONNX lets it have that type.
bool may_have_type(const OnnxNode& node, DType half);
// Of a matmul, a convolution or the like; 0 for other nodes.
double multiplications_of(const OnnxNode& node, const OnnxValues& inputs, const OnnxValues& outputs);

// The range of a 16-bit type.
struct HalfFormat {
  // Throws InvalidInput unless it is FP16 or BF16.
  explicit HalfFormat(Precision precision);

  // What is left with two bits of room above it.
  double limit() const { return largest / 4; }

  DType dtype;
  int32_t element;
  double largest;
  double smallest_normal;
  // Within limit(), and far below any score that is.
  float mask;
};

}  // namespace mezzo
