#include "mezzo/models/onnx/node.h"

#include <algorithm>

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/batch_norm/batch_norm.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/index/statistics.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/resample/taps.h"
#include "mezzo/ops/row_norm/row_norm.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

float epsilon_of(const NodeCall& call) {
  return std::max(call.real("epsilon", 1e-5F), std::numeric_limits<float>::min());
}

// In FP32. Undefined if it is left out, or is a constant that changes nothing.
Tensor vector_at(const NodeCall& call, size_t input, std::optional<float> neutral = {}) {
  if (!call.has(input) || (neutral && call[input].number() == neutral)) return {};
  return cast(call[input].reshaped({call[input].numel()}).plain(), DType::kFloat32);
}

OnnxValues batch_norm_value(const NodeCall& call) {
  const AxisOrder order = with_last(call[0].order(), {1});
  const Tensor x = call[0].dense(order);
  require(call.has(4), "it needs five inputs");
  const Tensor weight = vector_at(call, 1);
  const Tensor bias = vector_at(call, 2);
  Tensor mean = vector_at(call, 3);
  Tensor variance = vector_at(call, 4);
  const float kept = call.real("momentum", 0.9F);
  const auto is_buffer = [&](size_t input) {
    return call.dependences[input] == Dependence::kWeights && !is_learned(call[input].plain());
  };
  if (is_buffer(3) && is_buffer(4) && !call.wants(1) && !call.wants(2))
    return {
        {batch_norm(x, weight, bias, {call.is_training && !call.is_frozen, mean, variance, 1 - kept, epsilon_of(call)}),
         order}};

  // The graph has computed the statistics, as it does for a norm that keeps none.
  OnnxValues running;
  if (call.flag("training_mode")) {
    const std::vector<int> others = plain_order(x.rank() - 1);
    const Tensor given_mean = std::exchange(mean, mean_along(x, others));
    const Tensor given_variance = std::exchange(variance, var(x, others, false, 0));
    running = {given_mean * kept + mean * (1 - kept), given_variance * kept + variance * (1 - kept)};
  }
  running.emplace(running.begin(), cast((x - mean) * (rsqrt(variance + epsilon_of(call)) * weight) + bias, x.dtype()),
                  order);
  return running;
}

// A batch norm that keeps no statistics. Of one sample, as in weight standardisation, each channel is a row.
OnnxValue standardized_value(const NodeCall& call) {
  const OnnxValue& x = call[0];
  require(call.has(2) && x.rank() >= 2, "it needs an input with channels, a scale and a bias");
  if (x.size(0) != 1) {
    const AxisOrder order = with_last(x.order(), {1});
    return {batch_norm(x.dense(order), vector_at(call, 1), vector_at(call, 2), {.epsilon = epsilon_of(call)}), order};
  }
  const int64_t channels = x.size(1);
  Tensor y = layer_norm(reshape(x.plain(), {channels, -1}), {}, {}, epsilon_of(call)) *
             reshape(vector_at(call, 1), {channels, 1});
  if (const Tensor bias = vector_at(call, 2, 0); bias.defined()) y = y + reshape(bias, {channels, 1});
  return reshape(cast(y, x.dtype()), x.shape());
}

OnnxValue group_norm_value(const NodeCall& call, int64_t groups) {
  const OnnxValue& x = call[0];
  const AxisOrder order = channels_last(x.rank());
  // Up to opset 20 it has one number for each group.
  const auto for_channels = [&](size_t input, float neutral) {
    const Tensor given = vector_at(call, input, neutral);
    return given.defined() && given.numel() == groups && groups < x.size(1)
               ? reshape(expand(reshape(given, {groups, 1}), {groups, x.size(1) / groups}), {-1})
               : given;
  };
  // Older exporters lay each group out as one channel, which is a row.
  if (groups == x.size(1) && x.rank() == 3 && x.order().back() == 2 && call[1].number() == 1 && call[2].number() == 0)
    return {layer_norm(x.dense(), {}, {}, epsilon_of(call)), x.order()};
  return {group_norm(x.dense(order), groups, for_channels(1, 1), for_channels(2, 0), epsilon_of(call)), order};
}

OnnxValues row_norm_value(const NodeCall& call, bool centres) {
  const OnnxValue& x = call[0];
  const AxisOrder all = plain_order(x.rank());
  const std::vector<int> axes(all.begin() + x.axis_from(call.integer("axis", -1)), all.end());
  const AxisOrder order = with_last(x.order(), axes);
  const Tensor whole = x.dense(order);
  const Shape row(x.shape().begin() + axes[0], x.shape().end());
  Shape rows(whole.shape().begin(), whole.shape().begin() + axes[0]);
  rows.push_back(numel_of(row));
  const auto is_of_a_row = [&](size_t input) { return !call.has(input) || call[input].shape() == row; };
  const bool fuses = is_of_a_row(1) && is_of_a_row(2);
  const Tensor weight = fuses ? vector_at(call, 1, 1) : Tensor();
  const Tensor flat = reshape(whole, rows);
  OnnxValue y(reshape(centres ? layer_norm(flat, weight, fuses ? vector_at(call, 2, 0) : Tensor(), epsilon_of(call))
                              : rms_norm(flat, weight, epsilon_of(call)),
                      whole.shape()),
              order);
  if (!fuses) y = combine({y, call[1]}, [](const std::vector<Tensor>& in) { return in[0] * in[1]; });
  if (!fuses && call.has(2)) y = combine({y, call[2]}, [](const std::vector<Tensor>& in) { return in[0] + in[1]; });
  if (!call.wants(1) && !call.wants(2)) return {y};
  return {y, {mean_along(whole, axes, true), order}, {rsqrt(var(whole, axes, true, 0) + epsilon_of(call)), order}};
}

OnnxValue unit_length_value(const NodeCall& call) {
  const AxisOrder order = with_last(call[0].order(), {call[0].axis_from(call.integer("axis", -1))});
  const Tensor x = call[0].dense(order);
  require(call.integer("p", 2) == 1 || call.integer("p", 2) == 2, "its p must be 1 or 2");
  return {call.integer("p", 2) == 2 ? l2_normalize(x) : x / clamp(sum_along(abs(x), -1, true), 1e-12F, INFINITY),
          order};
}

OnnxValue local_response_value(const NodeCall& call) {
  const Tensor x = call[0].dense();
  const int64_t size = std::clamp<int64_t>(call.integer("size", 0), 0, INT32_MAX);
  const Tensor means = mean_of_windows(pow(x, 2), call[0].stored_axis(1), {size, 1, (size - 1) / 2, size / 2}, true);
  return {x * pow(means * call.real("alpha", 1e-4F) + call.real("bias", 1), -call.real("beta", 0.75F)),
          call[0].order()};
}

}  // namespace

OnnxOps norm_ops() {
  using Call = const NodeCall&;
  return {
      {"BatchNormalization", {batch_norm_value, 5, 3}},
      {".Standardize", {standardized_value, 3}},
      {"InstanceNormalization", {[](Call call) { return group_norm_value(call, call[0].size(1)); }, 3}},
      {"GroupNormalization", {[](Call call) { return group_norm_value(call, call.integer("num_groups", 0)); }, 3}},
      {"LayerNormalization", {[](Call call) { return row_norm_value(call, true); }, 3, 3}},
      {"RMSNormalization", {[](Call call) { return row_norm_value(call, false); }, 2}},
      {"LpNormalization", {unit_length_value, 1}},
      {"LRN", {local_response_value, 1}},
  };
}

}  // namespace mezzo
