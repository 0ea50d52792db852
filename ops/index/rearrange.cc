#include "mezzo/ops/index/rearrange.h"

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

Shape with_length(Shape shape, int axis, int64_t length) {
  shape[axis] = length;
  return shape;
}

// What lies beyond one end of the axis.
Tensor margin_of(const Tensor& x, int axis, int64_t width, bool is_after, PadMode mode, float value) {
  const int64_t length = x.size(axis);
  const Shape shape = with_length(x.shape(), axis, width);
  if (mode == PadMode::kConstant) return expand(Tensor::full({}, value, x.dtype(), x.device()), shape);
  require(mode == PadMode::kReplicate ? length > 0 : width < length + (mode == PadMode::kCircular ? 1 : 0),
          "pad: axis {} of shape {} is too short for a margin of {}", axis, x.shape(), width);
  if (mode == PadMode::kReplicate)
    return expand(slice(x, axis, is_after ? length - 1 : 0, is_after ? length : 1), shape);
  const int64_t begin = mode == PadMode::kCircular ? is_after ? 0 : length - width : is_after ? length - 1 - width : 1;
  const Tensor part = slice(x, axis, begin, begin + width);
  return mode == PadMode::kReflect ? flip(part, {axis}) : part;
}

}  // namespace

Tensor unsqueeze(const Tensor& x, int axis) {
  require(axis >= -x.rank() - 1 && axis <= x.rank(), "unsqueeze: shape {} has no place {} for an axis", x.shape(),
          axis);
  Shape shape = x.shape();
  shape.insert(shape.begin() + (axis < 0 ? axis + x.rank() + 1 : axis), 1);
  return reshape(x, shape);
}

Tensor squeeze(const Tensor& x, int axis) {
  Shape shape = x.shape();
  if (axis = axis_of("squeeze", x, axis); shape[axis] == 1) shape.erase(shape.begin() + axis);
  return reshape(x, shape);
}

Tensor stack(const std::vector<Tensor>& parts, int axis) {
  std::vector<Tensor> slabs;
  slabs.reserve(parts.size());
  for (const Tensor& part : parts) slabs.push_back(unsqueeze(part, axis));
  return concatenate(slabs, axis);
}

std::vector<Tensor> split(const Tensor& x, const Shape& lengths, int axis) {
  std::vector<Tensor> parts;
  int64_t left = x.size(axis_of("split", x, axis));
  for (const int64_t length : lengths) {
    if (length < 0 || length > left) break;
    parts.push_back(slice(x, axis, x.size(axis) - left, x.size(axis) - left + length));
    left -= length;
  }
  require(left == 0 && parts.size() == lengths.size(), "split: {} do not add up to axis {} of shape {}", lengths, axis,
          x.shape());
  return parts;
}

std::vector<Tensor> split(const Tensor& x, int64_t length, int axis) {
  require(length >= 1, "split: the parts' length must be 1 or more, not {}", length);
  const int64_t whole = x.size(axis_of("split", x, axis));
  Shape lengths(whole / length, length);
  if (whole % length != 0) lengths.push_back(whole % length);
  return split(x, lengths, axis);
}

// One of each run of `step`, so that it is a view which fuses.
Tensor slice(const Tensor& x, int axis, int64_t begin, int64_t end, int64_t step) {
  require(step >= 1, "slice: the step must be 1 or more, not {}; flip() reverses", step);
  axis = axis_of("slice", x, axis);
  Tensor part = slice(x, axis, begin, end);
  if (step = std::min(step, part.size(axis)); step <= 1) return part;
  const int64_t count = ceil_div(part.size(axis), step);
  if (begin < 0) begin += x.size(axis);
  // The runs start earlier where the last would be cut short, as for x[1::2].
  const int64_t early = std::clamp<int64_t>(begin + count * step - x.size(axis), 0, begin);
  const int64_t missing = std::max<int64_t>(begin - early + count * step - x.size(axis), 0);
  part = slice(x, axis, begin - early, begin - early + count * step - missing);
  if (missing > 0) part = concatenate({part, margin_of(part, axis, missing, true, PadMode::kConstant, 0)}, axis);
  Shape runs = with_length(part.shape(), axis, step);
  runs.insert(runs.begin() + axis, count);
  return select(reshape(part, runs), axis + 1, early);
}

Tensor flip(const Tensor& x, const std::vector<int>& axes) {
  Tensor result = x;
  for (const int axis : axes) {
    const int64_t length = x.size(axis_of("flip", x, axis));
    if (length > 1) result = index_select(result, axis, arange(static_cast<double>(length - 1), -1, -1, x.device()));
  }
  return result;
}

Tensor roll(const Tensor& x, int64_t shift, int axis) {
  const int64_t length = x.size(axis_of("roll", x, axis));
  const int64_t cut = length > 0 ? (length - shift % length) % length : 0;
  return cut == 0 ? x : concatenate({slice(x, axis, cut, length), slice(x, axis, 0, cut)}, axis);
}

Tensor pad(const Tensor& x, const Shape& widths, PadMode mode, float value) {
  require(widths.size() % 2 == 0 && std::ssize(widths) <= 2L * x.rank(),
          "pad: {} are not two widths for each of the last axes of {}", widths, x.shape());
  if (!std::isfinite(value)) check_if_unchecked(x);  // or the margin would be taken for its overflow
  Tensor result = x;
  for (int pair = 0; 2L * pair < std::ssize(widths); ++pair) {
    const int axis = x.rank() - 1 - pair;
    const int64_t before = widths[2L * pair];
    const int64_t after = widths[2L * pair + 1];
    require(std::min(before, after) > -(int64_t{1} << 31) && std::max(before, after) < int64_t{1} << 31 &&
                x.size(axis) + before + after >= 0,
            "pad: widths {} do not suit shape {}", widths, x.shape());
    const auto crop = [&] {
      if (before < 0 || after < 0)
        result = slice(result, axis, std::max<int64_t>(-before, 0), result.size(axis) + std::min<int64_t>(after, 0));
    };
    if (mode != PadMode::kConstant) crop();
    std::vector parts = {result};
    if (before > 0) parts.insert(parts.begin(), margin_of(result, axis, before, false, mode, value));
    if (after > 0) parts.push_back(margin_of(result, axis, after, true, mode, value));
    if (parts.size() > 1) result = concatenate(parts, axis);
    if (mode == PadMode::kConstant) crop();
  }
  return result;
}

}  // namespace mezzo
