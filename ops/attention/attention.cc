#include "mezzo/ops/attention/attention.h"

#include <algorithm>

#include "mezzo/framework/amp/op_interior.h"
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/draws.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/ops/attention/task.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/masked.h"
#include "mezzo/ops/softmax/softmax.h"

namespace mezzo {
namespace {

void check_shapes(const Tensor& queries, const Tensor& keys, const Tensor& values) {
  require(
      queries.rank() == 4 && keys.rank() == 4 && values.shape() == keys.shape() && queries.size(0) == keys.size(0) &&
          queries.size(3) == keys.size(3) &&
          (keys.size(1) > 0 ? queries.size(1) % keys.size(1) == 0 : queries.size(1) == 0),
      "attention: shapes {}, {} and {} must be [batch, heads, queries, width], and twice [batch, heads or a divisor "
      "of them, keys, width]",
      queries.shape(), keys.shape(), values.shape());
}

// Heads that the caller has repeated with expand() are read where they lie.
std::pair<Tensor, Tensor> without_repeated_heads(const Tensor& keys, const Tensor& values) {
  const Tensor own_keys = unexpanded(keys, std::nullopt, 1);
  const Tensor own_values = unexpanded(values, std::nullopt, 1);
  Shape shape = keys.shape();
  shape[1] = own_keys.size(1);
  return own_keys.shape() == shape && own_values.shape() == shape ? std::pair(own_keys, own_values)
                                                                  : std::pair(keys, values);
}

float scale_of(const AttentionOptions& options, const Tensor& keys) {
  return options.scale.value_or(1 / std::sqrt(static_cast<float>(keys.size(3))));
}

Attributes attributes_of(const AttentionOptions& options, const Tensor& keys) {
  Attributes all = {{"scale", scale_of(options, keys)},
                    {"causal", int64_t{options.causal}},
                    {"lower_right", int64_t{options.lower_right}},
                    {"masked", kMasked}};
  if (options.dropout != 0) all.merge(attributes_of_draw(options.dropout, keys.device()));
  return all;
}

Tensor compact_mask(const Tensor& mask) {
  Shape shape = mask.shape();
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  return unexpanded(reshape(mask, shape), 0, std::nullopt);
}

// What `positions` say, as a mask [batch, 1, queries, keys].
Tensor mask_of_documents(const Tensor& positions, int64_t keys, int64_t diagonal) {
  const auto places = [&](int64_t first, int64_t count) {
    return arange(static_cast<double>(first), static_cast<double>(first + count), 1, positions.device(),
                  DType::kFloat32);
  };
  const Tensor first_keys = places(diagonal, positions.size(1)) - positions.to(DType::kFloat32);
  return (places(0, keys) < reshape(first_keys, {positions.size(0), 1, -1, 1})) * (4 * kMasked);
}

}  // namespace

Tensor attention(const Tensor& queries, const Tensor& keys, const Tensor& values, const AttentionOptions& options) {
  return attention_with_key(queries, keys, values, options, {});
}

Tensor attention_with_key(const Tensor& queries, const Tensor& keys, const Tensor& values,
                          const AttentionOptions& options, const Tensor& key) {
  check_shapes(queries, keys, values);
  if (is_graph_read())
    return as_node(
        {"attention", {queries, keys, values, options.mask, options.positions}, attributes_of(options, keys)},
        [&] { return attention(queries, keys, values, options); });
  const OpTypes types = types_for(Op::kAttention, {queries, keys, values});
  if (options.mask.defined())
    check_mask("attention", options.mask, {keys.size(0), queries.size(1), queries.size(2), keys.size(2)},
               keys.device());
  if (queries.numel() == 0 || keys.numel() == 0)
    return record_constant(name_of(Op::kAttention), queries.shape(), types.output, {queries, keys, values});
  const float scale = scale_of(options, keys);
  require(scale > 0 && std::isfinite(scale), "attention: the scale must be above 0, not {}", scale);
  require(options.dropout >= 0 && options.dropout < 1, "attention: dropout must be at least 0 and below 1, not {}",
          options.dropout);
  require(options.causal || !options.lower_right, "attention: lower_right needs causal");
  const int64_t diagonal = options.lower_right ? keys.size(2) - queries.size(2) : 0;
  const Tensor& positions = options.positions;
  if (positions.defined()) {
    require(options.causal, "attention: positions need causal");
    require(!is_floating(positions.dtype()) && positions.shape() == Shape{queries.size(0), queries.size(2)} &&
                positions.device() == keys.device(),
            "attention: the positions must be integers [{}, {}] on {}, not {} {} on {}", queries.size(0),
            queries.size(2), keys.device().name(), name_of(positions.dtype()), positions.shape(),
            positions.device().name());
  }
  if (positions.defined() && (options.mask.defined() || options.dropout > 0)) {
    AttentionOptions masked = options;
    masked.mask = mask_of_documents(std::exchange(masked.positions, {}), keys.size(2), diagonal);
    if (options.mask.defined()) masked.mask = masked.mask + options.mask;
    return attention(queries, keys, values, masked);
  }

  if (const auto packed = fused(AttentionInputsCall{{queries, keys, values}}))
    return attention_with_key((*packed)[0], (*packed)[1], (*packed)[2], options, key);
  const auto [own_keys, own_values] = without_repeated_heads(keys, values);
  const Tensor mask = options.mask.defined() ? compact_mask(options.mask) : Tensor();
  AttentionTask task{cast(queries, types.input),
                     cast(own_keys, types.input),
                     cast(own_values, types.input),
                     mask,
                     {options.causal, diagonal, scale, options.dropout,
                      options.dropout > 0 && !key.defined() ? next_draw_key(keys.device()) : key,
                      positions.defined() ? positions.to(DType::kInt32) : Tensor()},
                     is_recording(mask)};
  for (const Tensor& input : {task.queries, task.keys, task.values}) check_through_view(input);
  check_if_unchecked(mask);
  // A fixed mask is no input on the tape, or blame would take its -inf for bad data.
  const std::vector<Tensor> inputs = {task.queries, task.keys, task.values, requires_grad(mask) ? mask : Tensor()};
  const bool with_backward = std::ranges::any_of(inputs, is_recording);
  AttentionPass pass;
  {
    const OpInterior interior;
    const bool fuses = keys.device().is_cuda() && is_half(types.input) && execution().fuse;
    if (fuses) pass = attend_fused(task, with_backward);
    if (!pass.output.defined() && positions.defined()) {
      task.mask = mask_of_documents(std::exchange(task.rule.positions, {}), keys.size(2), diagonal);
      if (fuses) pass = attend_fused(task, with_backward);
    }
    if (!pass.output.defined()) pass = attend_in_steps(task, types.tf32);
  }
  return record(name_of(Op::kAttention), OverflowCheck::kMakes, pass.output, inputs, std::move(pass.backward));
}

}  // namespace mezzo
