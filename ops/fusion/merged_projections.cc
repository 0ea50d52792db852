#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/fusion/light_patterns.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/fusion/rewriting.h"
#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/ops/matmul/task.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

// The pending linear layer whose result [batch, length, heads * width] was split into these heads, if there is one.
std::shared_ptr<const Origin> projection_behind(const Tensor& heads) {
  const std::shared_ptr<const Origin> turn = origin_of(heads);
  if (!turn || turn->op != "permute" || turn->shape != heads.shape()) return nullptr;
  const std::shared_ptr<const Origin> layer = origin_of(turn->inputs[0]);
  const int64_t row = heads.size(1) * heads.size(3);
  const TaskOf<GemmTask> gemm(turn->inputs[0]);
  const bool fits = layer && layer->op == name_of(Op::kLinear) && gemm && !gemm->fp8 &&
                    layer->shape == Shape{heads.size(0), heads.size(2), row} &&
                    view_of(heads).layout.strides == Shape{heads.size(2) * row, heads.size(3), row, 1};
  return fits ? layer : nullptr;
}

bool is_one_input(const Tensor& a, const Tensor& b) { return is_same(a, b) && a.impl().node == b.impl().node; }

}  // namespace

// Queries, keys and values that three linear layers make of one input, as parts of one layer's result.
// The weights are copied side by side, which pays where the input is the much larger matrix. Those that do not train
// would get a gradient computed for nothing.
AttentionInputsCall::Result merge_projections(const AttentionInputsCall& call) {
  const std::array<Tensor, 3>& inputs = call.inputs;
  if (!may_rewrite()) return {};
  const std::shared_ptr<const Origin> first = projection_behind(inputs[0]);
  std::vector<Tensor> weights;
  std::vector<Tensor> biases;
  for (const Tensor& heads : inputs) {
    const std::shared_ptr<const Origin> layer = first ? projection_behind(heads) : nullptr;
    if (!layer || heads.shape() != inputs[0].shape() || !is_one_input(layer->inputs[0], first->inputs[0]) ||
        is_recording(layer->inputs[1]) != is_recording(first->inputs[1]))
      return {};
    weights.push_back(layer->inputs[1]);
    if (layer->inputs[2].defined()) biases.push_back(layer->inputs[2]);
  }
  const Tensor& x = first->inputs[0];
  if (!is_half(x.dtype()) || biases.size() % 3 != 0 || x.numel() < 2 * weights[0].numel()) return {};

  const Replacement replacement(Op::kLinear);
  const Tensor all = linear(x, concatenate(weights, 0), biases.empty() ? Tensor() : concatenate(biases, 0));
  const Shape& shape = inputs[0].shape();
  const int64_t row = shape[1] * shape[3];
  std::array<Tensor, 3> parts;
  for (int64_t i = 0; i < 3; ++i)
    parts[i] =
        transpose(reshape(slice(all, 2, i * row, (i + 1) * row), {shape[0], shape[2], shape[1], shape[3]}), 1, 2);
  return parts;
}

}  // namespace mezzo
