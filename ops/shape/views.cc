#include "mezzo/ops/shape/views.h"

#include <algorithm>
#include <map>

#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/runtime/replay_check.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

struct PendingView final : Deferred {
  explicit PendingView(View of) : view(std::move(of)) {}
  Tensor compute() const override {
    if (view.partial_sums.defined() && view.is_contiguous()) return view.base.view(view.shape);
    return gather_strided(view.shape, view.base, view.layout);
  }

  View view;
};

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

struct PendingSlices final : Deferred {
  Tensor compute() const override {
    const Tensor& any = parts.begin()->second;
    Tensor dx = covered() == whole[axis] ? Tensor::empty(whole, any.dtype(), any.device())
                                         : Tensor::zeros(whole, any.dtype(), any.device());
    const Shape strides = strides_of(whole);
    for (const auto& [begin, part] : parts) {
      const View source = view_of(part);
      copy_strided(source.shape, source.base, source.layout, dx, {strides, begin * strides[axis]});
    }
    return dx;
  }

  int64_t covered() const {
    int64_t length = 0;
    for (const auto& [begin, part] : parts) length += part.size(axis);
    return length;
  }

  // If the parts lie side by side in one tensor already.
  std::optional<View> as_view() const {
    View all = view_of(parts.begin()->second);
    all.shape = whole;
    if (parts.size() == 1) {
      const bool is_whole = all.rest_is_zero && parts.begin()->first == 0 && all.is_contiguous();
      return is_whole ? std::optional(all) : std::nullopt;
    }
    if (covered() != whole[axis]) return std::nullopt;
    const auto& [second_begin, second] = *std::next(parts.begin());
    const int64_t stride = all.layout.strides[axis] =
        (view_of(second).layout.offset - all.layout.offset) / second_begin;
    for (const auto& [begin, part] : parts) {
      const View own = view_of(part);
      if (own.base.impl().storage != all.base.impl().storage ||
          own.base.impl().byte_offset != all.base.impl().byte_offset ||
          own.layout.offset != all.layout.offset + begin * stride || !has_strides(own, all.layout.strides))
        return std::nullopt;
    }
    return all;
  }

  Shape whole;
  int axis = 0;
  std::map<int64_t, Tensor> parts;
};

}  // namespace

bool View::is_contiguous() const {
  return layout.offset == 0 && has_strides(*this, strides_of(shape)) &&
         make_unfilled(shape, base.dtype(), {}).numel() == base.numel();
}

View view_of(const Tensor& x) {
  const auto recipe = recipe_of<PendingView>(x);
  return recipe ? recipe->view : View{x.detach(), x.shape(), {strides_of(x.shape())}};
}

Tensor tensor_of(const View& view, bool later) {
  note_host_values(view.layout.strides, view.layout.offset);
  if (!later || std::ranges::count(view.shape, 0) > 0) return gather_strided(view.shape, view.base, view.layout);
  // A gradient is never changed in place. One with sums stays a view, or it would lose them.
  if ((view.is_private || thread_context().work.backward) && !view.partial_sums.defined() && view.is_contiguous())
    return view.base.view(view.shape);
  materialize(view.base);  // so that a chain of views stays short
  return defer(view.shape, view.base.dtype(), view.base.device(), std::make_shared<PendingView>(view));
}

Tensor reshaped(const Tensor& x, const Shape& shape) {
  const auto recipe = recipe_of<PendingView>(x);
  const std::optional<Shape> strides = recipe ? strides_for(recipe->view, shape) : std::nullopt;
  if (!strides) return x.view(shape);
  View view = recipe->view;
  view.shape = shape;
  view.layout.strides = *strides;
  return tensor_of(view, true);
}

int64_t pitch_of(const View& view) {
  const int64_t rows = make_unfilled(view.shape, view.base.dtype(), {}).numel() / view.shape.back();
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

void check_through_view(const Tensor& x) {
  if (!is_unchecked(x)) return;
  const Tensor base = view_of(x).base;
  base.impl().provenance.unchecked = std::exchange(x.impl().provenance.unchecked, false);
  check_if_unchecked(base);
}

std::pair<Tensor, bool> place_slice(const Shape& whole, int axis, int64_t begin, const Tensor& dy,
                                    const Tensor& earlier) {
  if (dy.numel() == 0) return {Tensor::zeros(whole, dy.dtype(), dy.device()), false};
  const auto others = earlier.defined() ? recipe_of<PendingSlices>(earlier) : nullptr;
  const auto overlaps = [&](const auto& part) {
    return part.first < begin + dy.size(axis) && begin < part.first + part.second.size(axis);
  };
  const bool joins = others && others->axis == axis && std::ranges::none_of(others->parts, overlaps);
  auto slices = std::make_shared<PendingSlices>();
  slices->whole = whole;
  slices->axis = axis;
  if (joins) slices->parts = others->parts;
  slices->parts[begin] = dy;
  if (const std::optional<View> view = slices->as_view()) return {tensor_of(*view, true), joins};
  return {defer(whole, dy.dtype(), dy.device(), std::move(slices)), joins};
}

}  // namespace mezzo
