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
  // The gradients of x and w, for which forward must have been told to prepare; undefined unless wanted.
  std::pair<Tensor, Tensor> backward(const Tensor& dy, const Shape& shape_of_x, bool wants_dx, bool wants_dw) const;

 private:
  struct Copies {
    Fp8Rows straight;
    Fp8Rows transposed;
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
