#include "mezzo/framework/graph/views.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

// An axis of one element may have any stride.
bool has_strides(const View& view, const Shape& strides) {
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (view.shape[axis] != 1 && view.layout.strides[axis] != strides[axis]) return false;
  }
  return true;
}

// From the last axis, each new one takes its share of a run of old axes that lie one within another.
std::optional<Shape> strides_for(const View& view, const Shape& shape) {
  Shape strides(shape.size(), 1);
  size_t old = view.shape.size();
  int64_t stride = 1;
  int64_t left = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    while (left % shape[axis] != 0) {
      if (view.shape[--old] == 1) continue;
      if (left == 1) stride = view.layout.strides[old];
      if (view.layout.strides[old] != stride * left) return std::nullopt;
      left *= view.shape[old];
    }
    strides[axis] = stride;
    stride *= shape[axis];
    left /= shape[axis];
  }
  return strides;
}

// If the parts, by where they begin, lie side by side in one tensor already.
std::optional<View> as_one_view(const std::map<int64_t, Tensor>& parts, const Shape& whole, int axis) {
  View all = view_of(parts.begin()->second);
  all.shape = whole;
  if (parts.size() == 1) {
    const bool is_whole = all.rest_is_zero && parts.begin()->first == 0 && all.is_contiguous();
    return is_whole ? std::optional(all) : std::nullopt;
  }
  int64_t covered = 0;
  for (const auto& [begin, part] : parts) covered += part.size(axis);
  if (covered != whole[axis]) return std::nullopt;
  const auto& [second_begin, second] = *std::next(parts.begin());
  const int64_t stride = all.layout.strides[axis] = (view_of(second).layout.offset - all.layout.offset) / second_begin;
  for (const auto& [begin, part] : parts) {
    const View own = view_of(part);
    if (own.base.impl().storage != all.base.impl().storage ||
        own.base.impl().byte_offset != all.base.impl().byte_offset || stride <= 0 ||
        own.layout.offset != all.layout.offset + begin * stride || !has_strides(own, all.layout.strides))
      return std::nullopt;
  }
  return all;
}

struct PartTask {
  Tensor compute() const { return view.base.alias(view.shape, view.layout.offset); }

  View view;
};

// A part of one that gains by waiting waits with it.
Tensor part_of_gradient(const View& view) {
  const PartTask task{view};
  if (view.is_contiguous() || !gains_by_waiting(view.base, 0)) return task.compute();
  return add_node(make_node(task, view.shape, view.base.dtype(), view.base.device(), node_of(view.base)->traits));
}

}  // namespace

bool View::is_contiguous() const {
  return layout.offset == 0 && has_strides(*this, strides_of(shape)) && numel_of(shape) == base.numel();
}

View view_of(const Tensor& x) {
  const auto node = light_node_of(x);
  if (const Strided* op = node ? node->as<Strided>() : nullptr) {
    const View view{node->operands[0], node->shape, op->layout};
    if (const std::optional<Shape> strides =
            view.shape == x.shape() ? op->layout.strides : strides_for(view, x.shape()))
      return {view.base, x.shape(), {*strides, op->layout.offset}, op->is_private, op->rest_is_zero};
  }
  return {x.detach(), x.shape(), {strides_of(x.shape())}};
}

Tensor tensor_of(const View& view) {
  const Tensor& base = view.base;
  if (numel_of(view.shape) == 0 || !is_floating(base.dtype())) return gather_strided(view.shape, base, view.layout);
  // A gradient is never changed in place.
  const bool is_one_run =
      has_strides(view, strides_of(view.shape)) && view.layout.offset * size_of(base.dtype()) % 16 == 0;
  if (thread_context().work.backward && (view.is_contiguous() || (is_one_run && !light_node_of(base))))
    return part_of_gradient(view);
  if (view.is_contiguous() && view.is_private) return lazy_copy(base.alias(view.shape));
  // Each repeat would compute a pending base again.
  const auto pending = node_of(base);
  if (pending &&
      (pending->traits.laziness < Laziness::kAnyOps || (pending->is_light() && numel_of(view.shape) > base.numel())))
    materialize(base);
  return add_light_node(Strided{view.layout, view.is_private, view.rest_is_zero}, {base}, view.shape, base.dtype());
}

Tensor broadcast(const Tensor& x, const Shape& own, const Shape& shape) {
  View view = view_of(x.alias(own));
  for (size_t axis = 0; axis < own.size(); ++axis) view.layout.strides[axis] *= own[axis] == 1 ? 0 : 1;
  return tensor_of({view.base, shape, view.layout});
}

int64_t pitch_of(const View& view) {
  const int64_t rows = numel_of(view.shape) / view.shape.back();
  Shape padded = view.shape;
  padded.back() = view.base.numel() / rows;
  const bool fits =
      view.layout.offset == 0 && rows * padded.back() == view.base.numel() && has_strides(view, strides_of(padded));
  return fits ? padded.back() : 0;
}

View start_of_rows(const Tensor& base, const Shape& shape) {
  Shape padded = shape;
  padded.back() = base.size(-1);
  return {base, shape, {strides_of(padded)}, true};
}

std::pair<Tensor, bool> place_slice(const Shape& whole, int axis, int64_t begin, const Tensor& dy,
                                    const Tensor& earlier) {
  if (dy.numel() == 0) return {Tensor::zeros(whole, dy.dtype(), dy.device()), false};
  std::map<int64_t, Tensor> parts;
  const auto node = light_node_of(earlier);
  const Concatenation* others = node ? node->as<Concatenation>() : nullptr;
  bool joins = others != nullptr && others->axis == axis && node->shape == whole && node->dtype == dy.dtype();
  for (size_t i = 0; joins && i < others->begins.size(); ++i) {
    const int64_t start = others->begins[i];
    joins = start >= begin + dy.size(axis) || begin >= start + node->operands[i].size(axis);
    parts[start] = node->operands[i];
  }
  if (!joins) parts.clear();
  parts[begin] = dy;
  if (const std::optional<View> view = as_one_view(parts, whole, axis)) return {tensor_of(*view), joins};
  const auto begins = std::views::keys(parts);
  const auto tensors = std::views::values(parts);
  return {add_light_node(Concatenation{axis, {begins.begin(), begins.end()}}, {tensors.begin(), tensors.end()}, whole,
                         dy.dtype()),
          joins};
}

}  // namespace mezzo
