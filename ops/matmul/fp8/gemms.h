#pragma once

#include "mezzo/framework/amp/fp8_sites.h"
#include "mezzo/ops/matmul/fp8/task.h"

namespace mezzo {

// The three GEMMs of y = x * w in FP8. Backward casts x and w anew, so that no FP8 copy waits for it.
class Fp8Gemms {
 public:
  // Nothing if the op that last asked for its types runs in 16 bits or more.
  static std::optional<Fp8Gemms> choose(Op op, const LinearShape& sizes);

  // Whether that parameter is frozen, and has been cast once for all steps. Then no `w` below is read.
  bool take_frozen(const Tensor& weight);

  GemmTask forward(const Tensor& x, const Tensor& w, const Tensor& bias, const Shape& shape);
  // As saved_for_backward(), once forward has run.
  Tensor kept_of(const Tensor& x) const;

  // For the layer's result.
  void plan_gradient(const Tensor& y, bool of_x, bool of_w) const;
  // Whether dy needs no memory for its cast, which has run or computes it.
  bool takes_pending(const Tensor& dy) const;

  struct Backward {
    Tensor dx;
    Tensor dw;
    Tensor partial_sums;  // of dy, if they came with its cast
  };
  // The gradient of x is wanted if w is defined, and that of w if x is.
  Backward backward(const Tensor& dy, const Tensor& x, const Tensor& w, const Shape& shape_of_x) const;
  // The same, if the kernel that makes dy can write it in FP8 alone. Nothing else may read dy.
  std::optional<Backward> backward_as_last_reader(const Tensor& dy, const Tensor& x, const Tensor& w,
                                                  const Shape& shape_of_x) const;

 private:
  Fp8Gemms(Fp8Site site, const LinearShape& sizes, bool is_linear)
      : site_(std::move(site)), sizes_(sizes), is_linear_(is_linear) {}

  // These add the casts that are yet to run.
  Fp8Rows straight_input(const Tensor& x, std::vector<Fp8Copies>& casts);
  Fp8Rows transposed_input(const Tensor& x, std::vector<Fp8Copies>& casts) const;
  Fp8Rows weight(const Tensor& w, bool transposed, std::vector<Fp8Copies>& casts) const;

  const Fp8Copies* earlier_cast(const Tensor& dy) const;
  GemmTask input_gradient(const Fp8Operands& dy_and_w, const Shape& shape_of_x) const;

  Fp8Site site_;
  LinearShape sizes_;
  bool is_linear_;  // so w is [out, in]
  std::optional<Fp8Rows> frozen_;
  std::shared_ptr<Fp8Rows> transposed_input_;  // shared by the layers of one input, and filled by the first
};

}  // namespace mezzo
