// Elementwise work that rides on another kernel, forward and backward. Each part rounds as it would if it were stored.

#pragma once

#include <optional>

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/tensor/stand_in.h"

namespace mezzo {

// The draw of drop_path().
struct SampleDrop {
  bool defined() const { return key.defined(); }

  Tensor key;
  float probability = 0;
};

// y = relu(drop(activation(x + shift[channel]) * gain[channel]) + residual). Each part is optional.
struct Epilogue {
  Tensor shift;
  std::optional<Op> activation;
  Tensor gain;
  SampleDrop drop;
  Tensor residual;
  bool relu = false;
  // The first two parts keep x's type.
  DType type_of_product = DType::kFloat32;
  DType type_of_sum = DType::kFloat32;
};

// The way back: g = (dy + other) times the slope of the activation, which may follow a norm of x.
struct Gate {
  Tensor x;
  Tensor coefficients;  // of that norm
  Tensor mask;
  bool relu_from_x;  // a ReLU with no mask, which x and the coefficients give again
  Tensor other;
  bool always_store;
  std::optional<Op> activation;  // behind a norm, any but a ReLU
  Tensor activated;              // optional: gets that activation's values again

  // Otherwise dy can stand in for g, because the pass that reads it can apply the slope itself.
  bool must_store() const { return always_store || mask.defined() || other.defined(); }
};

// A tensor, and sums for each of its channels as FP32 [parts, kinds, channels]; the parts are yet to be added.
struct WithSums {
  Tensor values;
  Tensor partial_sums;
};

// A deferred tensor whose kernel can do some of that work. Each of these declines what it cannot do.
class Producer : public Deferred {
 public:
  // For one whose backward pass shares the work too: `result` after that step, on the tape.
  virtual Tensor absorb(const Tensor& /*result*/, const Epilogue& /*step*/) const { return {}; }
  // With each channel's sums of the values and of their squares. It also fulfils `result`.
  virtual std::optional<WithSums> compute_with_moments(const Tensor& /*result*/) const { return {}; }
  // With g's sums, and behind a norm those of g * (x - mean).
  virtual std::optional<WithSums> compute_through(const Gate&) const { return {}; }
};

// The input of a kernel that computes it as it loads, and stores it in `out`. It has a shift, a gain or a residual.
// It raises the overflow flag for any inf or NaN, but for one in a residual that was checked, which is a mask's.
struct EpiloguePass {
  Tensor x;
  Epilogue epilogue;
  Tensor out;
};

// dy times the derivative at x, if dy's producer can apply it. That kernel then fills the stand-in too.
Tensor gradient_from_producer(Op op, const Tensor& x, const Tensor& dy, const StandIn& stand_in);

// Of x * gain, in x's type and in FP32.
std::pair<Tensor, Tensor> gradients_through_gain(const Tensor& dy, const Tensor& x, const Tensor& gain, DType dtype);

// Those of x and of the gain, from a kernel that also wrote dy: `sums` has those of dx, and of dy * x.
struct ThroughGain {
  Tensor x;
  Tensor gain;
  Tensor dx;
  Tensor sums;
};
// A gradient that spares gradients_through_gain() its pass, if that is what reads it.
Tensor with_gain_taken(const Tensor& dy, ThroughGain through);

// Whether the kernels take rows of that width.
bool has_packed_rows(const Tensor& x, int64_t width);

}  // namespace mezzo
