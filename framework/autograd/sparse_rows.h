#pragma once

#include "mezzo/framework/tensor/kernels.h"

namespace mezzo {

// The task of a table's gradient in which most rows are 0. A leaf takes it as it is, and any other reader makes it
// dense.
struct SparseRows {
  Tensor compute() const {
    const Tensor dense = Tensor::zeros({places.numel(), rows.size(1)}, DType::kFloat32, rows.device());
    const Accumulation all{.total = dense, .addend = rows, .places = places};
    dispatch(dense.device(), [&](auto backend) { accumulate(backend, std::span(&all, 1)); });
    return dense;
  }

  Tensor rows;
  Tensor places;  // as in Accumulation
};

}  // namespace mezzo
