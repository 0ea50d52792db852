// Group norm is one pass for the sums of each sample's channels, a small kernel, and pending pointwise nodes. So what
// comes before it shares the first pass, and an activation or a residual sum behind it shares the second, both ways.

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/graph/sums.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/ops/row_norm/checks.h"
#include "mezzo/ops/row_norm/group_kernels.h"
#include "mezzo/ops/row_norm/row_norm.h"
#include "mezzo/ops/row_norm/task.h"

namespace mezzo {
namespace {

// All its arithmetic is FP32, and only the result and the input's gradient round.
class GroupNormalization {
 public:
  GroupNormalization(const Tensor& x, int64_t groups, Tensor weight, float epsilon)
      : x_(x.detach()),
        weight_(std::move(weight)),
        groups_(groups),
        epsilon_(epsilon),
        shape_{x.size(0), x.numel() / x.size(0) / x.size(-1), x.size(-1)},
        means_(new_table()),
        inverse_deviations_(new_table()) {
    // Values are measured from a channel's first, so that a large mean costs no accuracy and a constant gives 0.
    const Tensor origins =
        pending_cast(tensor_of({x_, {shape_[0], shape_[2]}, {{shape_[1] * shape_[2], 1}}}), DType::kFloat32);
    materialize(origins);
    expect_reuse(x_);
    std::vector terms = {pointwise(Op::kSubtract, x_, spread(origins))};
    if (x.dtype() != DType::kFloat16)
      terms.push_back(
          pointwise({{Op::kScale, MapResult::kValue, GroupMoments::kShrink}}, terms, x.shape(), DType::kFloat32));
    for (size_t i = terms.size(); i-- > 0;)
      terms.insert(terms.begin() + i + 1, pointwise(Op::kMultiply, terms[i], terms[i]));
    const Tensor sums = evaluate({.terms = terms, .groups = shape_[0], .width = shape_[2]});
    dispatch(x.device(), [&](auto backend) {
      for_each_group(backend, GroupMoments{by_group(sums), origins.data<float>(), epsilon, means_.data<float>(),
                                           inverse_deviations_.data<float>()});
    });
  }

  Tensor result(const Tensor& bias) const {
    Tensor y = normalized();
    if (weight_.defined()) y = pointwise(Op::kMultiply, y, weight_);
    return pending_cast(bias.defined() ? pointwise(Op::kAdd, y, bias) : y, x_.dtype());
  }

  void operator()(Gradients& gradients) const {
    const Tensor& dy = gradients.of_output();
    const int64_t channels = shape_[2];
    if (gradients.start_recording()) {
      const auto simpler = [&](const std::vector<Tensor>& inputs) {
        return plain_row_norm(Op::kLayerNorm, inputs, epsilon_, groups_);
      };
      // No gradient depends on the bias's values.
      return gradients.set_as({x_, weight_, Tensor::zeros({channels}, DType::kFloat32, dy.device())}, simpler, dy);
    }
    const Tensor sums =
        evaluate({.terms = {dy, pointwise(Op::kMultiply, dy, normalized())}, .groups = shape_[0], .width = channels});
    if (gradients.wanted(1)) gradients.set(1, totals_of({sums, 1}, {channels}));
    if (gradients.wanted(2)) gradients.set(2, totals_of({sums, 0}, {channels}));
    if (!gradients.wanted(0)) return;
    const Tensor means[] = {new_table(), new_table()};
    dispatch(dy.device(), [&](auto backend) {
      for_each_group(backend, GroupGradientMeans{by_group(sums),
                                                 weight_.defined() ? weight_.data<const float>() : nullptr,
                                                 {means[0].data<float>(), means[1].data<float>()}});
    });
    const Tensor g =
        pointwise(Op::kSubtract, weight_.defined() ? pointwise(Op::kMultiply, dy, weight_) : dy, spread(means[0]));
    const Tensor projected = pointwise(Op::kSubtract, g, pointwise(Op::kMultiply, normalized(), spread(means[1])));
    gradients.set(0, pointwise(Op::kMultiply, projected, spread(inverse_deviations_), x_.dtype()));
  }

 private:
  Tensor new_table() const { return Tensor::empty({shape_[0], shape_[2]}, DType::kFloat32, x_.device()); }
  Tensor spread(const Tensor& table) const { return broadcast(table, {shape_[0], 1, shape_[2]}, shape_); }
  Tensor normalized() const {
    return pointwise(Op::kMultiply, pointwise(Op::kSubtract, x_, spread(means_)), spread(inverse_deviations_));
  }
  GroupSums by_group(const Tensor& sums) const {
    return {sums.data<float>(), shape_[0] * groups_, sums.size(1), sums.size(2),
            shape_[2],          shape_[2] / groups_, shape_[1]};
  }

  Tensor x_;
  Tensor weight_;
  int64_t groups_;
  float epsilon_;
  Shape shape_;  // samples, pixels, channels
  Tensor means_;
  Tensor inverse_deviations_;
};

}  // namespace

Tensor group_norm(const Tensor& input, int64_t groups, const Tensor& weight, const Tensor& bias, float epsilon) {
  if (is_graph_read())
    return as_node({"group_norm", {input, weight, bias}, {{"groups", groups}, {"epsilon", epsilon}}},
                   [&] { return group_norm(input, groups, weight, bias, epsilon); });
  constexpr std::string_view kName = name_of(Op::kGroupNorm);
  const OpTypes types = types_for(Op::kGroupNorm, {input});
  check_norm(Op::kGroupNorm, input, weight, bias, epsilon);
  require(input.rank() >= 2 && groups >= 1 && input.size(-1) % groups == 0,
          "group_norm: the input must be [batch, ..., channels] with channels that {} groups divide, not {}", groups,
          input.shape());
  if (input.numel() == 0) return record_constant(kName, input.shape(), types.output, {input, weight, bias});
  require(input.size(0) * groups < int64_t{1} << 31, "group_norm: an input of shape {} has too many groups",
          input.shape());
  const Tensor x = cast(input, types.input);
  const GroupNormalization norm(x, groups, weight, epsilon);
  return record(kName, OverflowCheck::kSpreads, settled(norm.result(bias), {x, weight, bias}), {x, weight, bias}, norm);
}

}  // namespace mezzo
