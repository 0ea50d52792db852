// Attention with stored scores: the CPU's way, and the oracle for the fused kernels.

#include "mezzo/framework/amp/op_interior.h"
#include "mezzo/framework/graph/sums.h"
#include "mezzo/ops/attention/task.h"
#include "mezzo/ops/dropout/weight_drop.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/matmul/gemm.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/masked.h"

namespace mezzo {

Tensor with_heads(const Tensor& x, int64_t heads) {
  if (heads == x.size(1)) return x;
  const Tensor apart = reshape(x, {x.size(0), x.size(1), 1, x.size(2), x.size(3)});
  return reshape(expand(apart, {x.size(0), x.size(1), heads / x.size(1), x.size(2), x.size(3)}),
                 {x.size(0), heads, x.size(2), x.size(3)});
}

Tensor summed_over_groups(const Tensor& gradient, const Shape& shape) {
  return gradient.shape() == shape ? gradient : summed(gradient, shape, shape[0] * shape[1]);
}

// A mask that is the same for all queries stays one row, unless causality tells them apart.
SplitMask split_with_causality(const AttentionTask& task, int64_t multiple) {
  const int64_t batch = task.queries.size(0);
  const int64_t queries = task.queries.size(2);
  Tensor mask = task.mask.defined() ? task.mask : Tensor::zeros({1, 1, 1, 1}, DType::kFloat32, task.queries.device());
  const int64_t period = mask.size(0);
  const Shape sizes = {period > 1 ? batch / period : 1, period, mask.size(1), mask.size(2), task.keys.size(2)};
  mask = reshape(expand(mask, sizes), {-1, sizes[2], sizes[3], sizes[4]});
  return split_of(mask, task.rule.causal ? MaskRule{queries, queries / mask.size(2), task.rule.diagonal} : MaskRule(),
                  task.queries.dtype(), multiple);
}

AttentionPass attend_in_steps(const AttentionTask& task, bool tf32) {
  const AttentionRule& rule = task.rule;
  const auto stored = [dtype = task.queries.dtype()](const Tensor& x) { return x.to(dtype); };
  const auto wide = [](const Tensor& x) { return x.to(DType::kFloat32); };
  const auto rounded = [=](const Tensor& x) { return wide(stored(x)); };
  const auto thinned = [rule](const Tensor& x) {
    return rule.key.defined() ? x * WeightDropTask{rule.key, rule.dropout, x.shape()}.compute() : x;
  };
  const Tensor q = wide(task.queries);
  const Tensor k = wide(with_heads(task.keys, q.size(1)));
  const Tensor v = wide(with_heads(task.values, q.size(1)));
  const Tensor weights =
      probabilities_of(batched_gemm(q, k, {.b = true}, tf32) * rule.scale,
                       task.mask.defined() || rule.causal ? split_with_causality(task, 1) : SplitMask());
  // Forward rounds the weights while the largest of a row is still 1.
  const Tensor largest = Tensor::empty({q.size(0), q.size(1), q.size(2), 1}, DType::kFloat32, q.device());
  dispatch(q.device(), [&](auto backend) { row_maxima(backend, weights, largest); });
  const Tensor output = batched_gemm(rounded(thinned(weights / largest)), v, {}, tf32) * largest;
  return {stored(output), [=, of_keys = task.keys.shape(),
                           of_mask = task.mask.defined() ? task.mask.shape() : Shape()](Gradients& gradients) {
            const OpInterior interior;
            const Tensor dy = wide(gradients.of_output());
            const Tensor of_scores =
                gradient_of_scores(weights, thinned(batched_gemm(dy, v, {.b = true}, tf32)), DType::kFloat32);
            const Tensor of_products = rounded(of_scores * rule.scale);
            const auto by_key = [&](const Tensor& left, const Tensor& right) {
              return summed_over_groups(stored(batched_gemm(left, right, {.a = true}, tf32)), of_keys);
            };
            if (gradients.wanted(0)) gradients.set(0, stored(batched_gemm(of_products, k, {}, tf32)));
            if (gradients.wanted(1)) gradients.set(1, by_key(of_products, q));
            if (gradients.wanted(2)) gradients.set(2, by_key(rounded(thinned(weights)), dy));
            if (gradients.wanted(3))
              gradients.set(
                  3, sum_to_shape(reshape(of_scores, {-1, of_mask[0], q.size(1), q.size(2), k.size(2)}), of_mask));
          }};
}

}  // namespace mezzo
