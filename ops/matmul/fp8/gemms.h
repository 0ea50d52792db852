#pragma once

#include "mezzo/framework/amp/fp8_sites.h"
#include "mezzo/ops/matmul/gemm.h"

namespace mezzo {

// The three GEMMs of y = x * w in FP8. Backward casts x and w anew, so that no FP8 copy waits for it.
class Fp8Gemms {
 public:
  // Nothing if the op that last asked for its types runs in 16 bits or more.
  static std::optional<Fp8Gemms> choose(Op op, const LinearShape& sizes);

  Tensor forward(const Tensor& x, const Tensor& w, const Tensor& bias, const Shape& shape) const;
  // As saved_for_backward(), once forward has run.
  Tensor kept_of(const Tensor& x) const;

  struct Backward {
    Tensor dx;
    Tensor dw;
    Tensor partial_sums;  // of dy, if they came with its cast
  };
  // The gradient of x is wanted if w is defined, and that of w if x is.
  Backward backward(const Tensor& dy, const Tensor& x, const Tensor& w, const Shape& shape_of_x) const;

 private:
  Fp8Gemms(Fp8Site site, const LinearShape& sizes, bool is_linear)
      : site_(std::move(site)), sizes_(sizes), is_linear_(is_linear) {}

  Fp8Site site_;
  LinearShape sizes_;
  bool is_linear_;  // so w is [out, in]
};

}  // namespace mezzo
