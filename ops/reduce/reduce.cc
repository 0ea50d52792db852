#include "mezzo/ops/reduce/reduce.h"
#include <cmath>
#include <numeric>

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/sums.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/pass.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/reduce/kernels.h"
#include "mezzo/ops/reduce/task.h"

namespace mezzo {
namespace {

Tensor scanned(ScanPass::Kind kind, const Tensor& x, const AxisView& view, const Shape& shape) {
  const DType dtype = kind == ScanPass::Kind::kLargest ? x.dtype()
                      : is_floating(x.dtype())         ? DType::kFloat32
                                                       : DType::kInt64;
  Tensor out = Tensor::empty(shape, dtype, x.device());
  run_pass(x.device(),
           [&] { return ScanPass{kind, view, AnyElements(x), AnyElements(out), view.groups * view.width}; });
  return out;
}

Tensor reduce(Op op, const Tensor& input, const Shape& result, int64_t groups) {
  if (!is_floating(input.dtype())) {
    if (op == Op::kMean) return reduce(op, cast(input, DType::kFloat32), result, groups);
    const int64_t count = numel_of(result);
    const AxisView view{groups, input.numel() / std::max<int64_t>(count, 1), count / std::max<int64_t>(groups, 1)};
    return record(name_of(op), scanned(ScanPass::Kind::kTotal, input, view, result), {input}, nullptr);
  }
  const OpTypes types = types_for(op, {input});
  if (input.numel() == 0) return record_constant(name_of(op), result, types.output, {input}, op == Op::kMean ? NAN : 0);
  const Tensor x = cast(input, types.input);
  const int64_t width = numel_of(result) / groups;
  const int64_t rows = x.numel() / groups / width;
  const float factor = op == Op::kMean ? 1 / static_cast<float>(rows) : 1;
  const bool is_of_rows =
      op == Op::kMean && x.rank() > 1 && std::ssize(result) == x.rank() && width == 1 && rows == x.size(-1);
  const Tensor y = is_of_rows ? settled(add_node(make_node(RowMeanTask{x.detach(), result}, result, DType::kFloat32,
                                                           x.device(), {Laziness::kAnyOps})),
                                        {x})
                              : summed(x, result, groups, factor);
  return record(name_of(op), OverflowCheck::kSpreads, y, {x}, [=, shape = x.shape()](Gradients& gradients) {
    const auto spread = [=](const Tensor& dy) {
      const Tensor repeated = broadcast(dy, {groups, 1, width}, {groups, rows, width});
      return pointwise({{Op::kScale, MapResult::kValue, factor}}, {repeated}, shape, types.input);
    };
    gradients.set_linear(0, spread, [=](const Tensor& each) { return summed(each, result, groups, factor); });
  });
}

// A tensor as [groups, length, width] around an axis, and its shape without that axis.
std::pair<AxisView, Shape> around(std::string_view op, const Tensor& x, int axis, bool keep_axis) {
  axis = axis_of(op, x, axis);
  Shape shape = x.shape();
  const AxisView view{std::accumulate(shape.begin(), shape.begin() + axis, int64_t{1}, std::multiplies()), shape[axis],
                      strides_of(shape)[axis]};
  shape[axis] = 1;
  if (!keep_axis) shape.erase(shape.begin() + axis);
  return {view, shape};
}

Attributes attributes_of(int axis, bool keep_axis) {
  return {{"axis", int64_t{axis}}, {"keepdims", int64_t{keep_axis}}};
}

Tensor reduce_all(Op op, const Tensor& x) {
  if (is_graph_read()) return as_node({name_of(op), {x}}, [&] { return reduce_all(op, x); });
  return reduce(op, x, {}, 1);
}

Tensor reduce_along(Op op, const Tensor& x, int axis, bool keep_axis) {
  if (is_graph_read())
    return as_node({name_of(op), {x}, attributes_of(axis, keep_axis)},
                   [&] { return reduce_along(op, x, axis, keep_axis); });
  const auto [view, shape] = around(name_of(op), x, axis, keep_axis);
  return reduce(op, x, shape, view.groups);
}

Maxima maxima_along(std::string_view op, const Tensor& x, int axis, bool keep_axis) {
  const auto [view, shape] = around(op, x, axis, keep_axis);
  require(view.length >= 1 && view.length < 1 << 24, "{}: axis {} of shape {} must have a size of 1 to 2^24", op, axis,
          x.shape());
  Maxima maxima{view, Tensor::empty(shape, x.dtype(), x.device()), Tensor::empty(shape, DType::kInt32, x.device())};
  if (x.numel() > 0) dispatch(x.device(), [&](auto backend) { find_maxima(backend, x, maxima); });
  return maxima;
}

}  // namespace

Tensor sum(const Tensor& x) { return reduce_all(Op::kSum, x); }
Tensor mean(const Tensor& x) { return reduce_all(Op::kMean, x); }
Tensor sum_along(const Tensor& x, int axis, bool keep_axis) { return reduce_along(Op::kSum, x, axis, keep_axis); }
Tensor mean_along(const Tensor& x, int axis, bool keep_axis) { return reduce_along(Op::kMean, x, axis, keep_axis); }

Tensor max_along(const Tensor& input, int axis, bool keep_axis) {
  if (is_graph_read())
    return as_node({"max", {input}, attributes_of(axis, keep_axis)}, [&] { return max_along(input, axis, keep_axis); });
  if (!is_floating(input.dtype())) {
    const auto [view, shape] = around("max_along", input, axis, keep_axis);
    require(view.length >= 1, "max_along: axis {} of shape {} is empty", axis, input.shape());
    return record(name_of(Op::kMax), scanned(ScanPass::Kind::kLargest, input, view, shape), {input}, nullptr);
  }
  const Tensor x = cast(input, types_for(Op::kMax, {input}).input);
  const Maxima maxima = maxima_along("max_along", x, axis, keep_axis);
  return record(name_of(Op::kMax), maxima.values, {x},
                [view = maxima.view, places = maxima.places, shape = x.shape()](Gradients& gradients) {
                  const Tensor& dy = gradients.of_output();
                  const Tensor dx = Tensor::zeros(shape, dy.dtype(), dy.device());
                  if (dx.numel() > 0)
                    dispatch(dx.device(), [&](auto backend) { place_at_maxima(backend, {view, dy, places}, dx); });
                  gradients.set(0, dx);
                });
}

Tensor argmax(const Tensor& x, int axis, bool keep_axis) {
  if (is_graph_read())
    return as_node({"argmax", {x}, attributes_of(axis, keep_axis)}, [&] { return argmax(x, axis, keep_axis); });
  name_work("argmax");
  const NoGrad no_grad;
  return record(
      "argmax",
      maxima_along("argmax", is_floating(x.dtype()) ? x : converted(x, DType::kFloat32), axis, keep_axis).places, {x},
      nullptr);
}

Tensor cumsum(const Tensor& x, int axis) {
  if (is_graph_read()) return as_node({"cumsum", {x}, {{"axis", int64_t{axis}}}}, [&] { return cumsum(x, axis); });
  name_work("cumsum");
  const auto along = [view = around("cumsum", x, axis, true).first](ScanPass::Kind kind) {
    return [=](const Tensor& each) { return scanned(kind, each, view, each.shape()); };
  };
  const LinearMap forth = along(ScanPass::Kind::kSums);
  return record("cumsum", is_floating(x.dtype()) ? OverflowCheck::kSpreads : OverflowCheck::kBlind, forth(x), {x},
                [forth, back = along(ScanPass::Kind::kSumsFromEnd)](Gradients& gradients) {
                  gradients.set_linear(0, back, forth);
                });
}

}  // namespace mezzo
