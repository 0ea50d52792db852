#include "mezzo/ops/attention/attention.h"

#include <algorithm>

#include "mezzo/framework/amp/op_interior.h"
#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/runtime/replay_check.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/ops/attention/fused.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/matmul/gemm.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/padding.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/masked.h"

namespace mezzo {
namespace {

using Backward = std::function<void(Gradients&)>;
using Pass = std::pair<Tensor, Backward>;

// In the type of the queries. A mask that is the same for all queries stays one row, unless causality tells them apart.
SplitMask split_for(const AttentionTask& task, Tensor mask, int64_t multiple) {
  if (!mask.defined()) mask = Tensor::zeros({}, DType::kFloat32, task.queries.device());
  mask = expand(mask, *broadcast_shape(mask.shape(), {1, 1, 1, task.keys.size(2)}));
  const int64_t queries = task.queries.size(2);
  return split_of(mask, task.causal ? MaskRule{queries, queries / mask.size(2)} : MaskRule(), task.queries.dtype(),
                  multiple);
}

// Each step is FP32, and is stored. Where it stands in for the fused kernels, the weights, the output and the scores'
// gradient pass through `inner` as they do there, so that both overflow alike.
Pass attend_in_steps(const AttentionTask& task, const Tensor& mask, DType inner, bool tf32) {
  const auto stored = [dtype = task.queries.dtype()](const Tensor& x) { return x.to(dtype); };
  const auto rounded = [inner](const Tensor& x) { return x.to(inner).to(DType::kFloat32); };
  const auto wide = [](const Tensor& x) { return x.to(DType::kFloat32); };
  const Tensor q = wide(task.queries);
  const Tensor k = wide(task.keys);
  const Tensor v = wide(task.values);
  const Tensor weights = probabilities_of(batched_product(q, k, {.b = true}, tf32) * task.scale,
                                          mask.defined() || task.causal ? split_for(task, mask, 1) : SplitMask());
  // Forward rounds the weights while the largest of a row is still 1.
  const Tensor largest = Tensor::empty({q.size(0), q.size(1), q.size(2), 1}, DType::kFloat32, q.device());
  dispatch(q.device(), [&](auto backend) { row_maxima(backend, weights, largest); });
  const Tensor output = rounded(batched_product(rounded(weights / largest), v, {}, tf32) * largest);
  return {stored(output), [=, scale = task.scale](Gradients& gradients) {
            const OpInterior interior;
            const Tensor dy = wide(gradients.of_output());
            const Tensor of_scores =
                weights * (batched_product(dy, v, {.b = true}, tf32) - sum_along(dy * output, 3, true));
            const Tensor of_products = rounded(of_scores * scale);
            if (gradients.wanted(0)) gradients.set(0, stored(batched_product(of_products, k, {}, tf32)));
            if (gradients.wanted(1)) gradients.set(1, stored(batched_product(of_products, q, {.a = true}, tf32)));
            if (gradients.wanted(2)) gradients.set(2, stored(batched_product(rounded(weights), dy, {.a = true}, tf32)));
            if (gradients.wanted(3)) gradients.set(3, sum_to_shape(of_scores, mask.shape()));
          }};
}

Tensor with_width(const Tensor& x, int64_t width) {
  return resize(x, {x.size(0), x.size(1), x.size(2), width}, x.dtype());
}

// An undefined output if cuDNN cannot do it.
Pass attend_fused(AttentionTask task, const Tensor& mask, bool with_backward) {
  const Device device = task.queries.device();
  const int64_t width = task.queries.size(3);
  const int64_t padded = round_up(width, kTensorCoreMultiple);
  for (Tensor* x : {&task.queries, &task.keys, &task.values}) *x = with_width(*x, padded);
  Tensor alive;
  if (mask.defined()) {
    const SplitMask split = split_for(task, mask, kTensorCoreMultiple);
    task.bias = split.bias;
    alive = split.alive;
  }
  std::shared_ptr<const FusedAttention> fused;
  if_cuda(device, [&](auto cuda) { fused = fused_attention(cuda, task, with_backward); });
  if (!fused) return {};
  const auto cleared = [alive](const Tensor& x) { return alive.defined() ? x * alive : x; };
  const FusedAttention::Result result = fused->forward(task);
  return {with_width(cleared(result.output), width), [=](Gradients& gradients) {
            const OpInterior interior;
            const auto all = fused->backward(task, result, cleared(with_width(gradients.of_output(), padded)));
            for (size_t i = 0; i < all.size(); ++i) gradients.set(i, with_width(all[i], width));
          }};
}

}  // namespace

Tensor attention(const Tensor& queries, const Tensor& keys, const Tensor& values, const AttentionOptions& options) {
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

  note_host_values(scale, options.causal);
  const AttentionTask task{
      cast(queries, types.input), cast(keys, types.input), cast(values, types.input), {}, options.causal, scale};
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
