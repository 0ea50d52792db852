// Picks a fused kernel, and lays out its tensors so that the ops around it copy nothing.

#include "mezzo/ops/attention/fused.h"

#include <algorithm>

#include "mezzo/framework/amp/op_interior.h"
#include "mezzo/framework/graph/sums.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/matmul/routes.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/padding.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/masked.h"

namespace mezzo {
namespace {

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
        inputs[i].layout != expected)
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

FusedAttention::Sums run(const FusedAttention& fused, const FusedTask& task, const FusedAttention::Result& result,
                         const Tensor& dy = {}, const std::array<Tensor, 3>& gradients = {}) {
  return dispatch(result.output.device(), [&](auto) {
    FusedAttention::Sums sums = fused.run(task, result, dy, gradients);
    if (thread_context().watcher == nullptr) return sums;
    const double flops = (dy.defined() ? 10 : 4) * static_cast<double>(result.output.numel() * task.keys());
    thread_context().watcher->note(
        {task.rule.causal ? flops / 2 : flops, math_of(result.output.dtype(), false), true, std::string(fused.name())});
    return sums;
  });
}

// Mezzo's backward pass finds the scores twice. On an H100, that costs more than cuDNN's atomics from these lengths on.
bool suits_library(const FusedTask& task, const Tensor& mask) {
  const int64_t least = task.width() > 64 ? (task.rule.causal ? 2048 : 0) : (task.rule.causal ? 4096 : 768);
  const bool is_large = std::min(task.queries(), task.keys()) >= least;
  return is_large && !mask.defined() && !task.rule.key.defined() && !execution().deterministic;
}

void plan_gradients(FusedTask& task, int64_t heads_together) {
  for (int i = 0; i < 3; ++i) {
    const View& input = task.inputs[i];
    View& own = task.of_gradients[i] = {.shape = input.shape, .layout = input.layout};
    if (i > 0) own.shape[1] = task.heads() / heads_together;
    const bool is_by_position = input.layout.strides[2] > input.layout.strides[1] && own.shape == input.shape;
    if (!task.is_packed) own.layout = is_by_position ? by_position(own.shape) : Layout{strides_of(own.shape)};
  }
}

// Also fills in the task's bias, and which rows cuDNN is to take as alive.
std::shared_ptr<const FusedAttention> choose_kernel(const AttentionTask& given, FusedTask& task, Tensor& alive,
                                                    bool with_backward) {
  std::shared_ptr<const FusedAttention> fused;
  const auto try_library = [&] {
    plan_gradients(task, task.heads() / task.inputs[1].shape[1]);
    if_cuda(given.queries.device(), [&](auto cuda) { fused = cudnn_attention(cuda, task, with_backward); });
  };
  const bool has_documents = task.rule.positions.defined();  // which only the warpgroup kernels take
  if (!has_documents && suits_library(task, given.mask)) try_library();
  if (fused) return fused;
  if_cuda(given.queries.device(), [&](auto cuda) {
    if (!has_documents) fused = short_attention(cuda, task);
    if (!fused) fused = warpgroup_attention(cuda, task);
  });
  if (fused && given.mask.defined()) {
    const Tensor whole_rows = expand(given.mask, *broadcast_shape(given.mask.shape(), {task.keys()}));
    task.bias = split_of(whole_rows, {.opens_dead_rows = false}, given.queries.dtype(), kTensorCoreMultiple).bias;
  }
  if (fused) plan_gradients(task, fused->heads_together(task));
  if (fused || given.mask_is_learned || has_documents) return fused;
  if (given.mask.defined()) {
    const SplitMask split = split_with_causality(given, kTensorCoreMultiple);
    task.bias = split.bias;
    alive = split.alive;
  }
  try_library();
  return fused;
}

}  // namespace

AttentionPass attend_fused(const AttentionTask& given, bool with_backward) {
  const Device device = given.queries.device();
  const DType dtype = given.queries.dtype();
  const int64_t width = given.queries.size(3);
  const int64_t padded = round_up(width, kTensorCoreMultiple);
  FusedTask task{.inputs = {in_place(with_width(given.queries, padded)), in_place(with_width(given.keys, padded)),
                            in_place(with_width(given.values, padded))},
                 .rule = given.rule,
                 .bias_is_learned = given.mask_is_learned};
  const Shape& shape = task.inputs[0].shape;
  task.is_packed = lie_side_by_side(task.inputs);
  task.of_output = by_position(shape);  // the heads are nearly always joined next
  Tensor alive;
  const std::shared_ptr<const FusedAttention> fused = choose_kernel(given, task, alive, with_backward);
  if (!fused) return {};
  const FusedAttention::Result result{Tensor::empty(shape, dtype, device),
                                      Tensor::empty({shape[0], shape[1], shape[2]}, DType::kFloat32, device)};
  run(*fused, task, result);
  if (alive.defined()) {
    const WorkScope scope(device);
    if_cuda(device, [&](auto cuda) { clear_hidden_rows(cuda, task, alive, result); });
  }
  const Tensor output = tensor_of({result.output, shape, task.of_output, true});
  return {with_width(output, width),
          [=, of_mask = given.mask.defined() ? given.mask.shape() : Shape()](Gradients& gradients) {
            const OpInterior interior;
            const Tensor dy = laid_out(with_width(gradients.of_output(), padded), task.of_output);
            std::array<Tensor, 3> all;
            if (task.is_packed) all.fill(Tensor::empty({3 * dy.numel()}, dtype, device));
            for (int i = 0; i < 3 && !task.is_packed; ++i)
              all[i] = Tensor::empty(task.of_gradients[i].shape, dtype, device);
            const FusedAttention::Sums sums = run(*fused, task, result, dy, all);
            for (int i = 0; i < 3; ++i) {
              const Tensor own = tensor_of(
                  {with_sums(all[i], {sums.of_columns[i]}), task.of_gradients[i].shape, task.of_gradients[i].layout});
              gradients.set(i, with_width(summed_over_groups(own, task.inputs[i].shape), width));
            }
            if (gradients.wanted(3)) gradients.set(3, sum_to_shape(sums.of_bias, of_mask));
          }};
}

}  // namespace mezzo
