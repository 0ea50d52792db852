// Convolutions that run faster as another op.

#include "mezzo/ops/conv/conv.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/fusion/rewriting.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

// So it has a linear layer's patterns too.
Tensor pointwise_convolution_as_linear(const PointwiseCall& call) {
  const auto& [rule, y, bias, types] = call;
  const TaskOf<ConvPassTask> conv(y);
  const std::shared_ptr<const Origin> origin = origin_of(y);
  if (!adds_halves(call) || !conv || !origin || origin->shape != y.shape() || bias.shape() != Shape{y.size(-1)} ||
      !is_learned(bias))
    return {};
  // Of one pixel, as in squeeze-and-excite, the weight's gradient is better left on the side branch.
  const ConvGeometry& geometry = conv->task.geometry;
  if (!geometry.is_pointwise(1) || geometry.out_pixels() == geometry.batch) return {};
  const Replacement replacement(Op::kLinear);
  return linear(origin->inputs[0], reshape(origin->inputs[1], {geometry.out_channels, geometry.in_channels}), bias);
}

// So few channels are bound by memory even with zeros between their groups, and cuDNN is slow on such groups.
Tensor groups_as_one_convolution(const ConvCall& call) {
  constexpr int64_t kMostChannels = 64;
  constexpr int64_t kLeastPixels = 1 << 14;
  const auto& [batch, rows, columns, in, out, groups] = call.geometry;
  if (groups == 1 || in > kMostChannels || in / groups < 8 || in % 8 != 0 || out % 8 != 0 || !may_rewrite() ||
      call.geometry.out_pixels() < kLeastPixels || !call.x.device().is_cuda() || !is_half(call.x.dtype()))
    return {};
  const Replacement replacement(Op::kConv2d);
  const Tensor places = arange(0, static_cast<double>(groups), 1, call.x.device(), call.x.dtype());
  const Tensor is_own = is_equal(reshape(places, {groups, 1, 1, 1}), reshape(places, {groups, 1}));
  const Tensor filters = reshape(call.weight, {groups, -1, 1, in / groups}) * is_own;
  return conv2d(call.x, reshape(filters, {out, rows.filter, columns.filter, in}),
                {{rows.stride, columns.stride}, {rows.padding, columns.padding}, {rows.dilation, columns.dilation}});
}

}  // namespace mezzo
