#include "mezzo/ops/pool/pool.h"
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/pass.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/elementwise/sample_scale.h"
#include "mezzo/ops/pool/calls.h"
#include "mezzo/ops/pool/kernels.h"
#include "mezzo/ops/pool/windows.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

constexpr int64_t kMaxExtent = 1 << 28;
constexpr int64_t kMaxWindowOfMaximum = 16;  // a winner's place must fit a byte

void check_image(Op op, const Tensor& x) {
  require(x.rank() == 4 && x.size(1) * x.size(2) > 0, "{}: the input must be [batch, height, width, channels], not {}",
          name_of(op), x.shape());
  require(x.numel() < int64_t{1} << 31 && std::max(x.size(1), x.size(2)) < kMaxExtent,
          "{}: an input of shape {} is too large; it must have under 2^31 elements", name_of(op), x.shape());
}

std::vector<Windows> windows_of(Op op, const Tensor& x, const Pool2dOptions& options) {
  check_image(op, x);
  const auto along = [&](int64_t Size2::* side, int64_t length) {
    const int64_t size = options.size.*side;
    const int64_t stride = options.stride.*side;
    const int64_t padding = options.padding.*side;
    require(size >= 1 && size < kMaxExtent, "{}: the window's size must be 1 to {}, not {}", name_of(op),
            kMaxExtent - 1, size);
    require(stride >= 0 && stride < kMaxExtent, "{}: {} is not a stride", name_of(op), stride);
    require(padding >= 0 && padding <= size / 2, "{}: padding must be 0 to half the window, not {}", name_of(op),
            padding);
    require(size <= length + 2 * padding || options.ceil_mode, "{}: a window of {} does not fit an input of shape {}",
            name_of(op), size, x.shape());
    return Windows{size, stride > 0 ? stride : size, padding, padding, 1, options.ceil_mode};
  };
  return {along(&Size2::height, x.size(1)), along(&Size2::width, x.size(2))};
}

// Nothing unless the tuned kernels take such windows.
std::optional<PoolAxis> tuned_axis(Op op, const Windows& windows, int64_t length) {
  const int64_t count = windows.count(length);
  const PoolAxis axis{static_cast<int>(length), static_cast<int>(windows.size), static_cast<int>(windows.stride),
                      static_cast<int>(windows.before)};
  const bool fits = windows.dilation == 1 && windows.before == windows.after && windows.before <= windows.size / 2 &&
                    windows.size <= length + 2 * windows.before && axis.windows() == count &&
                    (op != Op::kMaxPool || windows.size <= kMaxWindowOfMaximum);
  return fits ? std::optional(axis) : std::nullopt;
}

Tensor tuned_pool(Op op, const Tensor& x, const PoolGeometry& geometry) {
  const auto& [rows, columns] = geometry;
  if (is_graph_read())
    return as_node({name_of(op),
                    {x},
                    {{"kernel_shape", Shape{rows.size, columns.size}},
                     {"strides", Shape{rows.stride, columns.stride}},
                     {"pads", Shape{rows.padding, columns.padding, rows.padding, columns.padding}}}},
                   [&] { return tuned_pool(op, x, geometry); });
  check_image(op, x);
  return pool_on_tape(op, x, geometry);
}

// The pool of x, with the winners that another tensor had.
Tensor pooled_alike(const Tensor& x, const PoolGeometry& geometry, const Tensor& winners) {
  if (!winners.defined()) return pool_on_tape(Op::kAvgPool, x, geometry);
  const Tensor wide = converted(x, DType::kFloat32);
  Tensor out = Tensor::empty(winners.shape(), DType::kFloat32, x.device());
  run_pass(x.device(), [&] {
    return WinnersPass{geometry,          x.size(3),  wide.data<float>(), winners.data<uint8_t>(),
                       out.data<float>(), out.numel()};
  });
  return out;
}

}  // namespace

Tensor pool_on_tape(Op op, const Tensor& input, const PoolGeometry& geometry) {
  const DType dtype = types_for(op, {input}).input;
  const Shape shape{input.size(0), geometry.rows.windows(), geometry.columns.windows(), input.size(3)};
  if (input.numel() == 0) return record_constant(name_of(op), shape, dtype, {input});
  const Tensor x = cast(input, dtype);
  if (Tensor result = op == Op::kMaxPool ? fused(MaxPoolCall{x, geometry}) : Tensor(); result.defined()) return result;
  Pooling pooling{.geometry = geometry, .x = x, .out = Tensor::empty(shape, dtype, x.device())};
  require(pooling.out.numel() < int64_t{1} << 31, "{}: an output of shape {} is too large", name_of(op), shape);
  if (op == Op::kMaxPool) pooling.winners = Tensor::empty(shape, DType::kUInt8, x.device());
  pooling.checks = op == Op::kMaxPool && is_unchecked(x);
  if (!is_mean_of_samples(geometry, pooling.winners) || !fused(SampleSumsCall{x, {}, geometry.share(), pooling.out}))
    dispatch(x.device(), [&](auto backend) { pool(backend, pooling); });
  return record(name_of(op), pooling.checks ? OverflowCheck::kWatches : OverflowCheck::kBlind, pooling.out, {x},
                [geometry, winners = pooling.winners, original = x.shape()](Gradients& gradients) {
                  const Tensor& dy = gradients.of_output();
                  if (is_mean_of_samples(geometry, winners)) {
                    const Tensor total = fused(GlobalPoolGradientCall{gradients.earlier(0), dy, geometry.share()});
                    if (total.defined()) return gradients.set_total(0, total);
                  }
                  const auto back = [=](const Tensor& each) {
                    Tensor dx = Tensor::empty(original, each.dtype(), each.device());
                    dispatch(each.device(), [&](auto backend) { unpool(backend, geometry, each, winners, dx); });
                    return dx;
                  };
                  gradients.set_linear(0, back,
                                       [=](const Tensor& each) { return pooled_alike(each, geometry, winners); });
                });
}

Tensor pool_windows(Op op, const Tensor& x, const std::vector<Windows>& windows, bool counts_padding) {
  if (windows.size() == 2) {
    const std::optional<PoolAxis> rows = tuned_axis(op, windows[0], x.size(1));
    const std::optional<PoolAxis> columns = tuned_axis(op, windows[1], x.size(2));
    if (rows && columns) {
      Tensor y = tuned_pool(op, x, {*rows, *columns});
      if (op == Op::kMaxPool || counts_padding || rows->padding + columns->padding == 0) return y;
      const Tensor ones = Tensor::full({1, x.size(1), x.size(2), 1}, 1, DType::kFloat32, x.device());
      return cast(y / tuned_pool(op, ones, {*rows, *columns}), y.dtype());
    }
  }
  // From the last axis, so that the first of equal maxima wins.
  Tensor y = x;
  for (auto axis = static_cast<int>(windows.size()); axis >= 1; --axis)
    y = op == Op::kMaxPool ? max_of_windows(y, axis, windows[axis - 1])
                           : mean_of_windows(y, axis, windows[axis - 1], counts_padding);
  return y;
}

Tensor max_pool2d(const Tensor& x, const Pool2dOptions& options) {
  return pool_windows(Op::kMaxPool, x, windows_of(Op::kMaxPool, x, options), true);
}

Tensor avg_pool2d(const Tensor& x, const Pool2dOptions& options) {
  return pool_windows(Op::kAvgPool, x, windows_of(Op::kAvgPool, x, options), options.count_include_pad);
}

Tensor global_avg_pool(const Tensor& x) {
  if (is_graph_read()) return as_node({"global_avg_pool", {x}}, [&] { return global_avg_pool(x); });
  check_image(Op::kAvgPool, x);
  const auto whole = [&](int axis) {
    const auto length = static_cast<int>(x.size(axis));
    return PoolAxis{length, length, length, 0};
  };
  return reshape(pool_on_tape(Op::kAvgPool, x, {whole(1), whole(2)}), {x.size(0), x.size(3)});
}

}  // namespace mezzo
