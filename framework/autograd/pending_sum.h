#pragma once

#include <utility>

#include "mezzo/framework/tensor/deferred.h"
#include "mezzo/framework/tensor/kernels.h"

namespace mezzo {

// Two gradients that meet at one tensor. They are added late, because the op that takes the sum may add as it reads.
struct PendingSum final : Deferred {
  PendingSum(Tensor earlier_term, Tensor later_term) : earlier(std::move(earlier_term)), later(std::move(later_term)) {}

  Tensor compute() const override {
    Tensor sum = empty_like(later);
    dispatch(sum.device(), [&](auto backend) { add_tensors(backend, earlier, later, sum); });
    return sum;
  }

  Tensor earlier;
  Tensor later;
};

}  // namespace mezzo
