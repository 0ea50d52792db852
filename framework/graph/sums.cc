#include "mezzo/framework/graph/sums.h"

#include "mezzo/framework/graph/by_products.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/graph/waiting_sums.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

// So few rows would leave a reduction's threads idle. As pointwise nodes, they share the pass of their reader.
Tensor pending_sum_of_rows(const Tensor& x, const Shape& sizes, float factor) {
  const View all = view_of(x.alias(sizes));
  const Shape& strides = all.layout.strides;
  Tensor total;
  for (int64_t row = 0; row < sizes[1]; ++row) {
    const Tensor term =
        sizes[1] == 1
            ? x
            : tensor_of(
                  {all.base, {sizes[0], sizes[2]}, {{strides[0], strides[2]}, all.layout.offset + row * strides[1]}});
    total = row == 0 ? term : pointwise(Op::kAdd, total, term);
  }
  return pointwise({{Op::kScale, MapResult::kValue, factor}}, {total}, total.shape(), DType::kFloat32);
}

}  // namespace

Tensor summed(const Tensor& x, const Shape& shape, int64_t groups, float factor) {
  constexpr int64_t kFewRows = 4;
  const int64_t width = numel_of(shape) / groups;
  const int64_t rows = x.numel() / groups / width;
  if (const auto* known = by_product_of<PartialSums>(x);
      known != nullptr && groups == 1 && known->parts.size(-1) == width)
    return totals_of(*known, shape, 1, factor);
  if (rows <= kFewRows && may_defer(x))
    return settled(pending_sum_of_rows(x, {groups, rows, width}, factor).alias(shape), {x});
  return add_sum({x, {}, shape, groups, factor});
}

Tensor totals_of(const PartialSums& sums, const Shape& shape, int64_t groups, float factor) {
  const int64_t count = numel_of(shape);
  const bool is_added_up =
      factor == 1 && (sums.parts.numel() == count ||
                      (sums.parts.numel() == sums.parts.size(-2) * count && groups == 1 && count % 4 == 0));
  return is_added_up ? sums.parts.alias(shape, sums.term * count) : add_sum({{}, sums, shape, groups, factor});
}

Tensor with_sums(Tensor dy, const PartialSums& sums) {
  if (sums.parts.defined()) attach(dy, sums);
  return dy;
}

}  // namespace mezzo
