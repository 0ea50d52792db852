#include "mezzo/framework/graph/sums.h"

#include "mezzo/framework/graph/by_products.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

struct ColumnSums {
  Tensor parts;
};

Tensor sum_of_stored(const Tensor& x, const Shape& shape, int64_t groups, float factor) {
  Tensor totals = Tensor::empty(shape, DType::kFloat32, x.device());
  dispatch(x.device(), [&](auto backend) { sum_rows(backend, x, totals, factor, groups); });
  return totals;
}

// So few rows would leave a reduction's threads idle. As pointwise nodes, they share the pass of their reader.
Tensor pending_sum_of_rows(const Tensor& x, const Shape& sizes, float factor) {
  const View all = view_of(x.alias(sizes));
  const Shape& strides = all.layout.strides;
  Tensor total;
  for (int64_t row = 0; row < sizes[1]; ++row) {
    const Tensor term =
        tensor_of({all.base, {sizes[0], sizes[2]}, {{strides[0], strides[2]}, all.layout.offset + row * strides[1]}});
    total = row == 0 ? term : pointwise(Op::kAdd, total, term);
  }
  return pointwise({{Op::kScale, MapResult::kValue, factor}}, {total}, total.shape(), DType::kFloat32);
}

Tensor sum_in_one_pass(const Tensor& x, const Shape& shape, int64_t groups, float factor, bool stores) {
  // Fewer elements take a single launch of the precompiled kernel.
  constexpr int64_t kMany = 1 << 20;
  constexpr int64_t kFewRows = 4;
  const int64_t width = numel_of(shape) / groups;
  if (const auto* known = by_product_of<ColumnSums>(x);
      known != nullptr && groups == 1 && known->parts.size(-1) == width)
    return totals_of(known->parts, shape, 1, factor);
  if (const int64_t rows = x.numel() / groups / width;
      execution().fuse && thread_context().work.backward && rows <= kFewRows)
    return pending_sum_of_rows(x, {groups, rows, width}, factor).alias(shape);
  if (!execution().fuse || (!light_node_of(x) && x.numel() < kMany)) return sum_of_stored(x, shape, groups, factor);
  // Only a result of this backward pass is sure to stay as it is.
  const bool is_fresh_gradient = thread_context().work.backward && node_of(x);
  const Tensor parts = evaluate(
      {.stored = stores ? std::vector{x} : std::vector<Tensor>(), .terms = {x}, .groups = groups, .width = width});
  if (is_fresh_gradient && width > 1) with_sums(x, parts);
  return totals_of(parts, shape, groups, factor);
}

}  // namespace

Tensor summed(const Tensor& x, const Shape& shape, int64_t groups, float factor) {
  return sum_in_one_pass(x, shape, groups, factor, false);
}

Tensor column_sums(const Tensor& dy, const Shape& shape) { return sum_in_one_pass(dy, shape, 1, 1, true); }

Tensor totals_of(const Tensor& parts, const Shape& shape, int64_t groups, float factor) {
  return parts.numel() == numel_of(shape) && factor == 1 ? parts.alias(shape)
                                                         : sum_of_stored(parts, shape, groups, factor);
}

Tensor with_sums(Tensor dy, const Tensor& parts) {
  if (parts.defined()) attach(dy, ColumnSums{parts});
  return dy;
}

}  // namespace mezzo
