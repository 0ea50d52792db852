#include "mezzo/models/onnx/node.h"

#include <algorithm>

#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/index/rearrange.h"
#include "mezzo/ops/index/scattering.h"
#include "mezzo/ops/index/statistics.h"
#include "mezzo/ops/pool/pool.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/softmax.h"

namespace mezzo {

namespace {

using Axes = const std::vector<int>&;
// It keeps the axes.
using Reduction = Tensor (*)(const Tensor&, Axes);

Tensor sum_over(const Tensor& x, Axes axes) { return sum_along(x, axes, true); }

Tensor mean_over(const Tensor& x, Axes axes) {
  const bool is_of_pixels = x.rank() == 4 && axes == std::vector{1, 2} && is_floating(x.dtype()) && x.numel() > 0;
  return is_of_pixels ? reshape(global_avg_pool(x), {x.size(0), 1, 1, x.size(3)}) : mean_along(x, axes, true);
}

// Of no elements, it is that value.
Tensor extreme_over(const Tensor& x, Axes axes, float of_none) {
  if (x.numel() > 0) return of_none < 0 ? max_along(x, axes, true) : min_along(x, axes, true);
  return Tensor::full(sum_over(x, axes).shape(), x.dtype() == DType::kBool && of_none < 0 ? 0 : of_none, x.dtype(),
                      x.device());
}

Tensor max_over(const Tensor& x, Axes axes) { return extreme_over(x, axes, -INFINITY); }

// By halves.
Tensor product_over(const Tensor& x, Axes axes) {
  Tensor product = is_floating(x.dtype()) ? cast(x, DType::kFloat32) : x;
  for (const int axis : axes) {
    while (product.size(axis) != 1) {
      const int64_t half = std::max<int64_t>(ceil_div(product.size(axis), 2), 1);
      Shape widths(2L * (x.rank() - axis));
      widths.back() = 2 * half - product.size(axis);
      const std::vector<Tensor> halves = split(pad(product, widths, PadMode::kConstant, 1), half, axis);
      product = halves[0] * halves[1];
    }
  }
  return product;
}

// As in PyTorch, zeros get no gradient.
Tensor length_over(const Tensor& x, Axes axes) {
  const Tensor squares = sum_over(pow(x, 2), axes);
  const Tensor is_zero = squares <= 0;
  return sqrt(squares + is_zero) * (1 - is_zero);
}

Tensor log_sum_exp_over(const Tensor& x, Axes axes) {
  const Tensor shift = clamp(max_over(cast(x.detach(), DType::kFloat32), axes), -3e38F, 3e38F);
  return log(sum_over(exp(x - shift), axes)) + shift;
}

OnnxValue reduced(const OnnxValue& x, Reduction reduce, const Shape& given, bool keeps_axes) {
  std::vector<int> axes;
  Shape without = x.shape();
  for (const int64_t axis : given) {
    if (std::exchange(without[x.axis_from(axis)], -1) != -1) axes.push_back(x.stored_axis(axis));
  }
  std::erase(without, -1);
  std::ranges::sort(axes);
  const Tensor result = reduce(x.dense(), axes);
  const OnnxValue kept(is_floating(x.dtype()) ? result : result.to(x.dtype()), x.order());
  return keeps_axes ? kept : kept.reshaped(without);
}

Shape axes_from(int first, int rank) {
  const AxisOrder all = plain_order(rank);
  return {all.begin() + std::min(first, rank), all.end()};
}

OnnxOp reduction(Reduction reduce) {
  return {[reduce](NodeCall& call) {
            Shape axes = call.integers_at(1, "axes").value_or(Shape());
            if (axes.empty() && !call.flag("noop_with_empty_axes")) axes = axes_from(0, call[0].rank());
            return reduced(call[0], reduce, axes, call.flag("keepdims", true));
          },
          2};
}

// Before opset 13, it is over all axes from that one on.
OnnxValue along_rows(const NodeCall& call, Tensor (*map)(const Tensor&)) {
  const OnnxValue& x = call[0];
  const int axis = x.axis_from(call.integer("axis", call.opset < 13 ? 1 : -1));
  if (call.opset < 13 && axis < x.rank() - 1) {
    Shape rows(x.shape().begin(), x.shape().begin() + axis);
    rows.push_back(numel_of({x.shape().begin() + axis, x.shape().end()}));
    return reshape(map(reshape(x.plain(), rows)), x.shape());
  }
  const AxisOrder order = with_last(x.order(), {axis});
  return {map(x.dense(order)), order};
}

// Of [batch, classes, ...].
OnnxValue likelihood_loss(const NodeCall& call, const Tensor& logarithms) {
  const Tensor labels = call[1].plain();
  const Tensor counts = call.node.attribute("ignore_index") != nullptr
                            ? logical_not(is_equal(labels, whole_number(call.integer("ignore_index", 0), call.device)))
                            : Tensor::full(labels.shape(), 1, DType::kBool, call.device);
  const Tensor classes = where(counts, labels, 0);
  const Tensor weights = where(
      counts,
      call.has(2) ? index_select(call[2].plain(), 0, classes) : Tensor::full({}, 1, DType::kFloat32, call.device), 0);
  const Tensor losses = -squeeze(gather(logarithms, -1, unsqueeze(classes, -1)), -1) * weights;
  const int kind = call.choice("reduction", {"mean", "sum", "none"});
  return kind == 0 ? sum(losses) / sum(weights) : kind == 1 ? sum(losses) : losses;
}

OnnxValues cross_entropy_value(const NodeCall& call) {
  const AxisOrder order = channels_last(call[0].rank());
  const int kind = call.choice("reduction", {"mean", "sum", "none"});
  const int64_t ignored = call.integer("ignore_index", kIgnoredLabel);
  if (kind < 2 && !call.wants(1) && std::in_range<int32_t>(ignored))
    return {cross_entropy(call[0].dense(order), call[1].plain(), {0, static_cast<int32_t>(ignored), kind == 1},
                          call.plain_or_none(2))};
  const Tensor logarithms = log_softmax(call[0].dense(order));
  return {likelihood_loss(call, logarithms), {logarithms, order}};
}

}  // namespace

OnnxOps reduction_ops() {
  using X = const Tensor&;
  using Call = const NodeCall&;
  return {
      {"ReduceSum", reduction(sum_over)},
      {"ReduceMean", reduction(mean_over)},
      {"ReduceMax", reduction(max_over)},
      {"ReduceMin", reduction([](X x, Axes axes) { return extreme_over(x, axes, INFINITY); })},
      {"ReduceProd", reduction(product_over)},
      {"ReduceL1", reduction([](X x, Axes axes) { return sum_over(abs(x), axes); })},
      {"ReduceL2", reduction(length_over)},
      {"ReduceSumSquare", reduction([](X x, Axes axes) { return sum_over(pow(x, 2), axes); })},
      {"ReduceLogSum", reduction([](X x, Axes axes) { return log(sum_over(x, axes)); })},
      {"ReduceLogSumExp", reduction(log_sum_exp_over)},
      {"GlobalAveragePool",
       {[](Call call) { return reduced(call[0], mean_over, axes_from(2, call[0].rank()), true); }, 1}},
      {"GlobalMaxPool", {[](Call call) { return reduced(call[0], max_over, axes_from(2, call[0].rank()), true); }, 1}},
      {"Softmax", {[](Call call) { return along_rows(call, softmax); }, 1}},
      {"LogSoftmax", {[](Call call) { return along_rows(call, log_softmax); }, 1}},
      {"NegativeLogLikelihoodLoss",
       {[](Call call) { return likelihood_loss(call, call[0].dense(channels_last(call[0].rank()))); }, 3}},
      {"SoftmaxCrossEntropyLoss", {cross_entropy_value, 3, 2}},
  };
}

}  // namespace mezzo
