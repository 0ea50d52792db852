#include "mezzo/ops/index/statistics.h"

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

// Neighbouring axes take one pass.
Tensor reduced_in_runs(std::string_view op, Tensor (*reduce)(const Tensor&, int, bool), const Tensor& x,
                       const std::vector<int>& axes, bool keep_axes) {
  std::vector<bool> is_reduced(x.rank());
  for (const int axis : axes) {
    require(!is_reduced[axis_of(op, x, axis)], "{}: the axes {} name one twice", op, axes);
    is_reduced[axis_of(op, x, axis)] = true;
  }
  Shape merged;
  Shape result;
  std::vector<int> runs;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool goes_on = is_reduced[axis] && axis > 0 && is_reduced[axis - 1];
    if (is_reduced[axis] && !goes_on) runs.insert(runs.begin(), static_cast<int>(merged.size()));
    (goes_on ? merged.back() : merged.emplace_back(1)) *= x.size(axis);
    if (!is_reduced[axis] || keep_axes) result.push_back(is_reduced[axis] ? 1 : x.size(axis));
  }
  Tensor y = reshape(x, merged);
  for (const int run : runs) y = reduce(y, run, true);
  return reshape(y, result);
}

}  // namespace

Tensor sum_along(const Tensor& x, const std::vector<int>& axes, bool keep_axes) {
  return reduced_in_runs("sum_along", sum_along, x, axes, keep_axes);
}
Tensor mean_along(const Tensor& x, const std::vector<int>& axes, bool keep_axes) {
  return reduced_in_runs("mean_along", mean_along, x, axes, keep_axes);
}
Tensor max_along(const Tensor& x, const std::vector<int>& axes, bool keep_axes) {
  return reduced_in_runs("max_along", max_along, x, axes, keep_axes);
}

Tensor min_along(const Tensor& x, const std::vector<int>& axes, bool keep_axes) {
  if (is_floating(x.dtype())) return -max_along(-x, axes, keep_axes);
  // Unlike negation, this reverses the order of all integers.
  return (-1 - max_along(-1 - x.to(DType::kInt64), axes, keep_axes)).to(x.dtype());
}

Tensor var(const Tensor& x, const std::vector<int>& axes, bool keep_axes, int64_t correction) {
  const Tensor wide = cast(x, DType::kFloat32);
  const Tensor centred = wide - mean_along(wide, axes, true);
  const Tensor biased = mean_along(centred * centred, axes, keep_axes);
  const int64_t count = x.numel() / std::max<int64_t>(biased.numel(), 1);
  return correction == 0
             ? biased
             : biased * (static_cast<float>(count) / static_cast<float>(std::max<int64_t>(count - correction, 0)));
}

}  // namespace mezzo
