// Elementwise work that rides on another kernel, forward and backward. Each part rounds as it would if it were stored.

#pragma once

#include <optional>

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/graph/sums.h"

namespace mezzo {

// The draw of drop_path().
struct SampleDrop {
  bool defined() const { return key.defined(); }

  Tensor key;
  float probability = 0;
};

// y = relu(drop(activation(x + bias[channel]) * scale[channel]) + residual). Each part is optional.
struct Epilogue {
  Tensor bias;
  std::optional<Op> activation;
  Tensor scale;
  SampleDrop drop;
  Tensor residual;
  bool relu = false;
  // The first two parts keep x's type.
  DType type_of_product = DType::kFloat32;
  DType type_of_sum = DType::kFloat32;
};

// The way back: g = (dy + other) times the derivative of the activation, which may follow a norm of x.
struct BackwardEpilogue {
  Tensor x;
  Tensor coefficients;  // of that norm
  Tensor mask;
  bool relu_from_x;  // a ReLU with no mask, which x and the coefficients give again
  Tensor other;
  bool always_store;
  std::optional<Op> activation;  // behind a norm, any but a ReLU
  Tensor activated;              // optional: gets that activation's values again

  // Otherwise dy can stand in for g, because the pass that reads it can apply the derivative itself.
  bool must_store() const { return always_store || mask.defined() || other.defined(); }
};

// A tensor, and sums for each of its channels as FP32 [parts, kinds, channels]; the parts are yet to be added.
struct WithSums {
  Tensor values;
  Tensor partial_sums;
};

// The input of a kernel that computes it as it loads, and stores it in `out`. With no `out` it is x as it is.
// It raises the overflow flag for any inf or NaN, but for one in a residual that was checked, which is a mask's.
struct EpiloguePass {
  Tensor x;
  Epilogue epilogue;
  Tensor out;
};

// The gradients of x * scale, from a kernel that also wrote dy: `sums` has those of dx, and then of dy * x.
struct ThroughScale {
  Tensor x;
  Tensor scale;
  Tensor dx;
  PartialSums sums;
};

// An activation of x or, with dy, its gradient.
struct Activation {
  Op op;
  Tensor x;
  Tensor dy;
};

// activation(gate) * up, as in SwiGLU and GEGLU.
struct GatedUnit {
  Op op;
  Tensor gate;
  Tensor up;
};

// Whether the kernels take rows of that width.
inline bool has_packed_rows(const Tensor& x, int64_t width) {
  return width % 8 == 0 && x.numel() > 0 && x.numel() < int64_t{1} << 33;
}

// One number for each of x's channels.
inline bool is_per_channel(const Tensor& vector, const Tensor& x) {
  return vector.rank() >= 1 && x.rank() >= vector.rank() && vector.size(-1) == x.size(-1) &&
         vector.numel() == x.size(-1) && x.numel() > vector.numel();
}

}  // namespace mezzo
