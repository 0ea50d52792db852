#include "mezzo/ops/shape/shape.h"
#include <algorithm>
#include <cmath>
#include <numeric>

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/origin.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

namespace {

// The view's elements, which lie at `layout` in x. As in PyTorch, a write into them reaches x; but not through a
// reshape that would have had to copy them there.
Tensor part_of(const Tensor& x, const View& view, const Layout& layout, bool keeps_order) {
  Tensor part = settled(tensor_of(view), {x});
  if (thread_context().work.settled) return part;
  const std::shared_ptr<Storage>& source = x.impl().storage;
  part.impl().storage->write_through = [weak = std::weak_ptr(source), link = source->write_through ? source : nullptr,
                                        offset = x.impl().byte_offset, shape = x.shape(), sizes = view.shape, layout,
                                        keeps_order](const Tensor& written, const Change& change) {
    if (weak.expired() || (!keeps_order && written.shape() != sizes)) return change(written);
    const Tensor whole = tensor_on(weak.lock(), offset, shape, written.dtype());
    const Tensor own = tensor_on(written.impl().storage, 0, sizes, written.dtype());
    change_in_place(whole, [&](const Tensor&) {
      copy_strided(sizes, whole, layout, own, {strides_of(sizes)});
      change(written);
      copy_strided(sizes, own, {strides_of(sizes)}, whole, layout);
    });
  };
  return part;
}

}  // namespace

Tensor reshape(const Tensor& x, Shape shape) {
  if (is_graph_read()) return as_node({"reshape", {x}}, [&] { return reshape(x, shape); });
  const auto open = std::ranges::find(shape, -1);
  double given = 1;  // which cannot wrap around
  for (auto size = shape.begin(); size != shape.end(); ++size) {
    if (size != open) given *= *size >= 0 ? static_cast<double>(*size) : NAN;
  }
  const auto count = static_cast<double>(x.numel());
  require(open == shape.end() ? given == count : given > 0 && std::fmod(count, given) == 0,
          "reshape: {} does not fit shape {}", x.shape(), shape);
  if (open != shape.end()) *open = static_cast<int64_t>(count / given);
  if (shape == x.shape()) return x;
  Tensor y =
      record("reshape", OverflowCheck::kCarries, x.alias(shape), {x}, [original = x.shape()](Gradients& gradients) {
        const Tensor& dy = gradients.of_output();
        gradients.set(0, gradients.start_recording() ? reshape(dy, original) : dy.alias(original));
      });
  if (requires_grad(y) == requires_grad(x) && origin_of(x)) y.impl().origin = x.impl().origin;
  return y;
}

Tensor permute(const Tensor& x, const std::vector<int>& order) {
  if (is_graph_read())
    return as_node({"permute", {x}, {{"order", Shape(order.begin(), order.end())}}}, [&] { return permute(x, order); });
  name_work("permute");
  View view = view_of(x);
  const Shape strides = std::exchange(view.layout.strides, {});
  Shape& shape = view.shape = {};
  Layout own;
  std::vector<int> back(x.rank(), -1);
  for (const int given : order) {
    const int axis = axis_of("permute", x, given);
    back[axis] = static_cast<int>(shape.size());
    shape.push_back(x.size(axis));
    view.layout.strides.push_back(strides[axis]);
    own.strides.push_back(strides_of(x.shape())[axis]);
  }
  require(order.size() == back.size() && std::ranges::count(back, -1) == 0,
          "permute: {} must name each axis of shape {} once", order, x.shape());
  return record("permute", OverflowCheck::kCarries, part_of(x, view, own, false), {x}, [back](Gradients& gradients) {
    gradients.start_recording();
    gradients.set(0, permute(gradients.of_output(), back));
  });
}

Tensor transpose(const Tensor& x, int first, int second) {
  std::vector<int> order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[axis_of("transpose", x, first)], order[axis_of("transpose", x, second)]);
  return permute(x, order);
}

Tensor slice(const Tensor& x, int axis, int64_t begin, int64_t end) {
  if (is_graph_read())
    return as_node({"slice", {x}, {{"axis", int64_t{axis}}, {"begin", begin}, {"end", end}}},
                   [&] { return slice(x, axis, begin, end); });
  name_work("slice");
  axis = axis_of("slice", x, axis);
  const int64_t length = x.size(axis);
  const int64_t first = begin < 0 ? begin + length : begin;
  const int64_t last = end < 0 ? end + length : end;
  require(first >= 0 && first <= last && last <= length, "slice: {} up to {} is no part of axis {} of shape {}", begin,
          end, axis, x.shape());
  check_through_view(x);
  View view = view_of(x);
  view.shape[axis] = last - first;
  view.layout.offset += first * view.layout.strides[axis];
  view.rest_is_zero = false;
  const Layout own{strides_of(x.shape()), first * strides_of(x.shape())[axis]};
  return record(
      "slice", part_of(x, view, own, true), {x}, [whole = x.shape(), axis, first, last](Gradients& gradients) {
        if (gradients.start_recording()) {
          return gradients.set_linear(
              0, [=](const Tensor& dy) { return place_slice(whole, axis, first, dy, {}).first; },
              [=](const Tensor& each) { return slice(each, axis, first, last); });
        }
        const auto [dx, is_total] = place_slice(whole, axis, first, gradients.of_output(), gradients.earlier(0));
        is_total ? gradients.set_total(0, dx) : gradients.set(0, dx);
      });
}

Tensor select(const Tensor& x, int axis, int64_t position) {
  axis = axis_of("select", x, axis);
  const int64_t length = x.size(axis);
  require(position >= -length && position < length, "select: axis {} of shape {} has no position {}", axis, x.shape(),
          position);
  const int64_t first = position < 0 ? position + length : position;
  Shape shape = x.shape();
  shape.erase(shape.begin() + axis);
  return reshape(slice(x, axis, first, first + 1), shape);
}

Tensor concatenate(const std::vector<Tensor>& parts, int axis) {
  if (is_graph_read())
    return as_node({"concatenate", parts, {{"axis", int64_t{axis}}}}, [&] { return concatenate(parts, axis); });
  require(!parts.empty(), "concatenate: it needs an input");
  DType dtype = parts.front().dtype();
  for (const Tensor& part : parts) {
    require(part.device() == parts.front().device(), "concatenate: one input is on {} and another on {}",
            parts.front().device().name(), part.device().name());
    dtype = common_type(dtype, part.dtype());
  }
  std::vector<Tensor> floating;
  std::ranges::copy_if(parts, std::back_inserter(floating), is_floating, &Tensor::dtype);
  if (!floating.empty()) dtype = types_for(Op::kConcatenate, floating).input;
  axis = axis_of("concatenate", parts.front(), axis);
  Shape shape = parts.front().shape();
  shape[axis] = 0;
  std::vector<Tensor> inputs;
  std::vector<int64_t> starts;
  for (const Tensor& part : parts) {
    Shape others = part.shape();
    if (others.size() == shape.size()) others[axis] = shape[axis];
    require(others == shape, "concatenate: shapes {} and {} differ in more than axis {}", parts.front().shape(),
            part.shape(), axis);
    inputs.push_back(is_floating(dtype) ? cast(part, dtype) : part.to(dtype));
    starts.push_back(shape[axis]);
    shape[axis] += part.size(axis);
  }
  Concatenation places{axis};
  std::vector<Tensor> filled;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].numel() == 0) continue;
    places.begins.push_back(starts[i]);
    filled.push_back(inputs[i]);
  }
  starts.push_back(shape[axis]);
  const bool is_node = !filled.empty() && is_floating(dtype);
  const Tensor out = is_node ? settled(add_light_node(places, filled, shape, dtype), inputs)
                             : Tensor::empty(shape, dtype, parts.front().device());
  for (size_t i = 0; !is_node && i < filled.size(); ++i)
    copy_strided(filled[i].shape(), filled[i], {strides_of(filled[i].shape())}, out,
                 {strides_of(shape), places.begins[i] * strides_of(shape)[axis]});
  return record(name_of(Op::kConcatenate), OverflowCheck::kCarries, out, inputs, [starts, axis](Gradients& gradients) {
    gradients.start_recording();
    for (size_t i = 0; i + 1 < starts.size(); ++i) {
      if (gradients.wanted(i)) gradients.set(i, slice(gradients.of_output(), axis, starts[i], starts[i + 1]));
    }
  });
}

}  // namespace mezzo
