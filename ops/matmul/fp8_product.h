#pragma once

#include "mezzo/framework/amp/fp8_sites.h"
#include "mezzo/ops/matmul/fp8_kernels.h"

namespace mezzo {

// The three products of y = x * w in FP8. It keeps FP8 copies for backward, and neither x nor w.
class Fp8Product {
 public:
  // Nothing if the op that last asked for its types runs in 16 bits or more.
  static std::optional<Fp8Product> choose(Op op, const LinearShape& sizes);

  Tensor forward(const Tensor& x, const Tensor& w, const Tensor& bias, const Shape& shape, bool wants_dx,
                 bool wants_dw);
  struct Backward {
    Tensor dx;
    Tensor dw;
    Tensor partial_sums;  // of dy, if they came with its cast
  };
  // Forward must have been told to prepare for the gradients. They are undefined unless wanted.
  Backward backward(const Tensor& dy, const Shape& shape_of_x, bool wants_dx, bool wants_dw) const;

 private:
  struct Copies {
    Fp8Rows straight;
    Fp8Rows transposed;
    Tensor partial_sums;
  };

  Fp8Product(Fp8Site site, const LinearShape& sizes, bool is_linear)
      : site_(std::move(site)), sizes_(sizes), is_linear_(is_linear) {}

  Copies cast(Fp8Tensor which, const Tensor& matrix, int64_t columns, bool straight, bool transposed) const;

  Fp8Site site_;
  LinearShape sizes_;
  bool is_linear_;  // so w is [out, in]
  Fp8Rows x_by_input_{};
  Fp8Rows w_by_input_{};
};

}  // namespace mezzo
