#include "mezzo/ops/attention/attention.h"

#include <algorithm>

#include "mezzo/framework/amp/op_interior.h"
#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/runtime/replay_check.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/attention/fused.h"
#include "mezzo/ops/attention/onnx_form.h"
#include "mezzo/ops/dropout/kernels.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/matmul/gemm.h"
#include "mezzo/ops/matmul/routes.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/padding.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/masked.h"

namespace mezzo {
namespace {

struct AttentionTask {
  Tensor queries;
  Tensor keys;
  Tensor values;
  bool causal;
  float scale;
  float dropout;
  Tensor key;  // of the dropout's draws
};

using Backward = std::function<void(Gradients&)>;
using Pass = std::pair<Tensor, Backward>;

// In the type of the queries. A mask that is the same for all queries stays one row, unless causality tells them apart.
SplitMask split_for(const AttentionTask& task, Tensor mask, bool causal, int64_t multiple) {
  if (!mask.defined()) mask = Tensor::zeros({}, DType::kFloat32, task.queries.device());
  mask = expand(mask, *broadcast_shape(mask.shape(), {1, 1, 1, task.keys.size(2)}));
  const int64_t queries = task.queries.size(2);
  return split_of(mask, causal ? MaskRule{queries, queries / mask.size(2)} : MaskRule(), task.queries.dtype(),
                  multiple);
}

// Each step is FP32, and is stored. Where it stands in for the fused kernels, the weights, the output and the scores'
// gradient pass through `inner` as they do there, so that both overflow alike.
Pass attend_in_steps(const AttentionTask& task, const Tensor& mask, DType inner, bool tf32) {
  const auto stored = [dtype = task.queries.dtype()](const Tensor& x) { return x.to(dtype); };
  const auto rounded = [inner](const Tensor& x) { return x.to(inner).to(DType::kFloat32); };
  const auto wide = [](const Tensor& x) { return x.to(DType::kFloat32); };
  const auto thinned = [key = task.key, rule = DropRule{task.dropout, 1}](const Tensor& x) {
    return key.defined() ? dropped(x, key, rule) : x;
  };
  const Tensor q = wide(task.queries);
  const Tensor k = wide(task.keys);
  const Tensor v = wide(task.values);
  const Tensor weights =
      probabilities_of(batched_product(q, k, {.b = true}, tf32) * task.scale,
                       mask.defined() || task.causal ? split_for(task, mask, task.causal, 1) : SplitMask());
  // Forward rounds the weights while the largest of a row is still 1.
  const Tensor largest = Tensor::empty({q.size(0), q.size(1), q.size(2), 1}, DType::kFloat32, q.device());
  dispatch(q.device(), [&](auto backend) { row_maxima(backend, weights, largest); });
  const Tensor output = rounded(batched_product(rounded(thinned(weights / largest)), v, {}, tf32) * largest);
  return {stored(output), [=, scale = task.scale](Gradients& gradients) {
            const OpInterior interior;
            const Tensor dy = wide(gradients.of_output());
            const Tensor of_scores =
                weights * (thinned(batched_product(dy, v, {.b = true}, tf32)) - sum_along(dy * output, 3, true));
            const Tensor of_products = rounded(of_scores * scale);
            if (gradients.wanted(0)) gradients.set(0, stored(batched_product(of_products, k, {}, tf32)));
            if (gradients.wanted(1)) gradients.set(1, stored(batched_product(of_products, q, {.a = true}, tf32)));
            if (gradients.wanted(2))
              gradients.set(2, stored(batched_product(rounded(thinned(weights)), dy, {.a = true}, tf32)));
            if (gradients.wanted(3)) gradients.set(3, sum_to_shape(of_scores, mask.shape()));
          }};
}

Tensor with_width(const Tensor& x, int64_t width) {
  return resize(x, {x.size(0), x.size(1), x.size(2), width}, x.dtype());
}

// With the heads of one position side by side, and room for `parts` such tensors between two positions.
Layout by_position(const Shape& shape, int64_t parts = 1, int64_t part = 0) {
  const int64_t row = shape[1] * shape[3];
  return {{shape[2] * parts * row, shape[3], parts * row, 1}, part * row};
}

// Where it lies, if cuDNN can read it there. The stride of an axis of one element is free, so it gets a usual one.
View in_place(const Tensor& x) {
  View view = view_of(x);
  Shape& strides = view.layout.strides;
  if (x.size(1) == 1) strides[1] = x.size(3);
  if (x.size(2) == 1) strides[2] = x.size(1) * strides[1];
  if (x.size(0) == 1) strides[0] = std::max(x.size(1) * strides[1], x.size(2) * strides[2]);
  const bool fits =
      strides[3] == 1 && (view.layout.offset | strides[0] | strides[1] | strides[2]) % kTensorCoreMultiple == 0;
  if (!fits) view = {x.detach(), x.shape(), {strides_of(x.shape())}};
  materialize(view.base);
  return view;
}

bool lie_side_by_side(const std::array<View, 3>& inputs) {
  for (int i = 0; i < 3; ++i) {
    const Layout expected = by_position(inputs[0].shape, 3, i);
    if (inputs[i].base.impl().storage != inputs[0].base.impl().storage || inputs[i].shape != inputs[0].shape ||
        inputs[i].layout.strides != expected.strides || inputs[i].layout.offset != expected.offset)
      return false;
  }
  return true;
}

// The memory of a tensor that is laid out so.
Tensor laid_out(const Tensor& x, const Layout& layout) {
  const View view = in_place(x);
  if (view.layout.strides == layout.strides && view.layout.offset == 0) return view.base;
  Tensor copy = empty_like(x);
  copy_strided(view.shape, view.base, view.layout, copy, layout);
  return copy;
}

Tensor run(const FusedAttention& fused, const FusedTask& task, const FusedAttention::Result& result,
           const Tensor& dy = {}, const std::array<Tensor, 3>& gradients = {}) {
  return dispatch(result.output.device(), [&](auto) {
    Tensor partial_sums = fused.run(task, result, dy, gradients);
    if (thread_context().watcher == nullptr) return partial_sums;
    const double flops = (dy.defined() ? 10 : 4) * static_cast<double>(result.output.numel() * task.inputs[1].shape[2]);
    thread_context().watcher->note(
        {task.causal ? flops / 2 : flops, math_of(result.output.dtype(), false), true, std::string(fused.name())});
    return partial_sums;
  });
}

// Mezzo's backward pass finds the scores twice. On an H100, that costs more than cuDNN's atomics from these lengths on.
bool suits_library(const FusedTask& task, const Tensor& mask) {
  const int64_t length = std::min(task.inputs[0].shape[2], task.inputs[1].shape[2]);
  return !mask.defined() && !execution().deterministic && length >= (task.causal ? 4096 : 768);
}

// An undefined output if no kernel can do it.
Pass attend_fused(const AttentionTask& given, const Tensor& mask, bool with_backward) {
  const Device device = given.queries.device();
  const int64_t width = given.queries.size(3);
  const int64_t padded = round_up(width, kTensorCoreMultiple);
  FusedTask task{.inputs = {in_place(with_width(given.queries, padded)), in_place(with_width(given.keys, padded)),
                            in_place(with_width(given.values, padded))},
                 .causal = given.causal,
                 .scale = given.scale,
                 .dropout = given.dropout,
                 .key = given.key};
  task.is_packed = lie_side_by_side(task.inputs);
  const auto like = [](const View& view) {
    return view.layout.strides[2] > view.layout.strides[1] ? by_position(view.shape) : Layout{strides_of(view.shape)};
  };
  task.of_output = like(task.inputs[0]);
  for (int i = 0; i < 3; ++i) task.of_gradients[i] = task.is_packed ? task.inputs[i].layout : like(task.inputs[i]);
  std::shared_ptr<const FusedAttention> fused;
  if (suits_library(task, mask))
    if_cuda(device, [&](auto cuda) { fused = cudnn_attention(cuda, task, with_backward); });
  if (!fused) if_cuda(device, [&](auto cuda) { fused = own_attention(cuda, task, mask); });
  const SplitMask split =
      mask.defined() ? split_for(given, mask, given.causal && !fused, kTensorCoreMultiple) : SplitMask();
  task.bias = split.bias;
  if (!fused) if_cuda(device, [&](auto cuda) { fused = cudnn_attention(cuda, task, with_backward); });
  if (!fused) return {};
  const Shape& shape = task.inputs[0].shape;
  const FusedAttention::Result result{Tensor::empty(shape, given.queries.dtype(), device),
                                      Tensor::empty({shape[0], shape[1], shape[2]}, DType::kFloat32, device)};
  run(*fused, task, result);
  if (mask.defined()) {
    const WorkScope scope(device);
    if_cuda(device, [&](auto cuda) { clear_hidden_rows(cuda, task, split.alive, result); });
  }
  const Tensor output = tensor_of({result.output, result.output.shape(), task.of_output, true}, true);
  return {with_width(output, width), [=](Gradients& gradients) {
            const OpInterior interior;
            const Tensor dy = laid_out(with_width(gradients.of_output(), padded), task.of_output);
            std::array<Tensor, 3> all;
            if (task.is_packed) all.fill(Tensor::empty({3 * dy.numel()}, dy.dtype(), device));
            for (int i = 0; i < 3 && !task.is_packed; ++i)
              all[i] = Tensor::empty(task.inputs[i].shape, dy.dtype(), device);
            const Tensor partial_sums = run(*fused, task, result, dy, all);
            for (int i = 0; i < 3; ++i) {
              const View view{all[i], task.inputs[i].shape, task.of_gradients[i], false, false, partial_sums};
              gradients.set(i, with_width(tensor_of(view, true), width));
            }
          }};
}

}  // namespace

Tensor attention(const Tensor& queries, const Tensor& keys, const Tensor& values, const AttentionOptions& options) {
  if (is_tracing() && options.dropout == 0)
    return traced(attention, onnx_form::attention, queries, keys, values, options);
  const OpTypes types = types_for(Op::kAttention, {queries, keys, values});
  require(
      queries.rank() == 4 && keys.rank() == 4 && values.shape() == keys.shape() &&
          queries.shape() == Shape{keys.size(0), keys.size(1), queries.size(2), keys.size(3)},
      "attention: shapes {}, {} and {} must be [batch, heads, queries, width], and twice [batch, heads, keys, width]",
      queries.shape(), keys.shape(), values.shape());
  const Tensor& mask = options.mask;
  if (mask.defined())
    check_mask("attention", mask, {keys.size(0), keys.size(1), queries.size(2), keys.size(2)}, keys.device());
  if (queries.numel() == 0 || keys.numel() == 0)
    return record_constant(name_of(Op::kAttention), queries.shape(), types.output, {queries, keys, values});
  const float scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(keys.size(3))));
  require(scale > 0 && std::isfinite(scale), "attention: the scale must be above 0, not {}", scale);

  require(options.dropout >= 0 && options.dropout < 1, "attention: dropout must be at least 0 and below 1, not {}",
          options.dropout);

  note_host_values(scale, options.causal, options.dropout);
  const AttentionTask task{cast(queries, types.input),
                           cast(keys, types.input),
                           cast(values, types.input),
                           options.causal,
                           scale,
                           options.dropout,
                           options.dropout > 0 ? next_draw_key(keys.device()) : Tensor()};
  for (const Tensor& input : {task.queries, task.keys, task.values}) check_through_view(input);
  // A fixed mask is no input on the tape, or blame would take its -inf for bad data.
  const std::vector<Tensor> inputs = {task.queries, task.keys, task.values, requires_grad(mask) ? mask : Tensor()};
  const DType inner = is_recording(mask) ? DType::kFloat32 : types.input;
  const bool can_fuse = keys.device().is_cuda() && is_half(inner) && execution().fuse;
  const bool with_backward = std::ranges::any_of(inputs, is_recording);
  Pass pass;
  {
    const OpInterior interior;
    if (can_fuse) pass = attend_fused(task, mask, with_backward);
    if (!pass.first.defined()) pass = attend_in_steps(task, mask, inner, types.tf32);
  }
  return record(name_of(Op::kAttention), Sight::kMakes, pass.first, inputs, std::move(pass.second));
}

}  // namespace mezzo
