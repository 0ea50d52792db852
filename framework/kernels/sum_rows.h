#pragma once

#include <vector>

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Sees x as [groups, rows, terms, width], and writes factor times the sum of one term's rows to `out`, which is
// [groups, width]. The order of addition is fixed.
struct RowSum {
  int64_t width() const { return out.numel() / groups; }
  int64_t rows() const { return x.numel() / terms / out.numel(); }

  Tensor x;
  Tensor out;
  float factor = 1;
  int64_t groups = 1;
  int64_t terms = 1;
  int64_t term = 0;
};

// A GPU runs several in one launch.
void sum_rows(Cpu, const std::vector<RowSum>& sums);
void sum_rows(Cuda, const std::vector<RowSum>& sums);

template <class Backend>
void sum_rows(Backend backend, const Tensor& x, const Tensor& out, float factor = 1, int64_t groups = 1) {
  sum_rows(backend, {{x, out, factor, groups}});
}

}  // namespace mezzo
