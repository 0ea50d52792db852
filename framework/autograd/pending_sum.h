#pragma once

#include <utility>

#include "mezzo/framework/tensor/deferred.h"
#include "mezzo/framework/tensor/kernels.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

// A gradient on its way to a tensor of another type, or one that meets an earlier one there. It is converted and added
// late, because the op that takes it may do so as it reads.
struct PendingSum final : Deferred {
  PendingSum(Tensor earlier_term, Tensor later_term, DType of_sum)
      : earlier(std::move(earlier_term)), later(std::move(later_term)), dtype(of_sum) {}

  Tensor compute() const override {
    if (!earlier.defined()) return converted(later, dtype);
    Tensor sum = Tensor::empty(later.shape(), dtype, later.device());
    dispatch(sum.device(), [&](auto backend) { add_tensors(backend, earlier, later, sum); });
    return sum;
  }

  // With an earlier term, both are of the sum's type or narrower.
  Tensor earlier;
  Tensor later;
  DType dtype;
};

// The same values, in the narrower type that they are yet to be widened from, if there is one.
inline Tensor before_widening(const Tensor& gradient) {
  const auto sum = recipe_of<PendingSum>(gradient);
  return sum && !sum->earlier.defined() && sum->dtype == DType::kFloat32 ? sum->later : gradient;
}

}  // namespace mezzo
