#include "mezzo/ops/row_norm/row_norm.h"

#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/runtime/replay_check.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/ops/row_norm/group_kernels.h"
#include "mezzo/ops/row_norm/kernels.h"
#include "mezzo/ops/shape/broadcast.h"

namespace mezzo {
namespace {

void send_back(const RowNorm& norm, Gradients& gradients) {
  const Tensor& dy = gradients.of_output();
  const int64_t width = dy.size(-1);
  if (gradients.wanted(0)) {
    const Tensor dx = empty_like(norm.x);
    dispatch(dy.device(), [&](auto backend) { row_norm_gradient(backend, norm, dy, dx); });
    gradients.set(0, dx);
  }
  if (gradients.wanted(1)) {
    const int64_t count = std::min<int64_t>(ceil_div(dy.numel() / width, 16), 1024);
    const Tensor parts = Tensor::empty({count, width}, DType::kFloat32, dy.device());
    dispatch(dy.device(), [&](auto backend) { row_norm_weight_parts(backend, norm, dy, parts); });
    gradients.set(1, sum_to_shape(parts, {width}));
  }
  if (gradients.wanted(2)) gradients.set(2, sum_to_shape(dy, {width}));
}

void check(Op op, const Tensor& input, const Tensor& weight, const Tensor& bias, float epsilon) {
  const Device device = input.device();
  require(input.rank() >= 1, "{}: a scalar has no axis to take it over", name_of(op));
  require(epsilon > 0 && std::isnormal(epsilon), "{}: epsilon must be above 0, not {}", name_of(op), epsilon);
  note_host_values(epsilon);
  const int64_t width = input.size(-1);
  for (const Tensor& vector : {weight, bias}) {
    if (!vector.defined()) continue;
    require(vector.shape() == Shape{width} && vector.dtype() == DType::kFloat32 && vector.device() == device,
            "{}: for an input of shape {} on {}, weight and bias must be fp32 [{}] there, not {} {} on {}", name_of(op),
            input.shape(), device.name(), width, name_of(vector.dtype()), vector.shape(), vector.device().name());
  }
}

Tensor normalize(Op op, const Tensor& input, const Tensor& weight, const Tensor& bias, float epsilon) {
  const OpTypes types = types_for(op, {input});
  const Device device = input.device();
  check(op, input, weight, bias, epsilon);
  if (input.numel() == 0) return record_constant(name_of(op), input.shape(), types.output, {input, weight, bias});
  const int64_t width = input.size(-1);
  const RowNorm norm{{op, static_cast<float>(width), epsilon},
                     cast(input, types.input),
                     weight,
                     Tensor::empty({input.numel() / width, sizeof(RowScale)}, DType::kUInt8, device)};
  const Tensor out = empty_like(norm.x);
  dispatch(device, [&](auto backend) { normalize_rows(backend, norm, bias, out); });
  return record(name_of(op), Sight::kSpreads, out, {norm.x, weight, bias},
                [norm](Gradients& gradients) { send_back(norm, gradients); });
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float epsilon) {
  return normalize(Op::kLayerNorm, x, weight, bias, epsilon);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, float epsilon) {
  return normalize(Op::kRmsNorm, x, weight, {}, epsilon);
}

Tensor l2_normalize(const Tensor& x, float epsilon) { return normalize(Op::kL2Normalize, x, {}, {}, epsilon); }

Tensor group_norm(const Tensor& input, int64_t groups, const Tensor& weight, const Tensor& bias, float epsilon) {
  constexpr std::string_view kName = name_of(Op::kGroupNorm);
  const OpTypes types = types_for(Op::kGroupNorm, {input});
  check(Op::kGroupNorm, input, weight, bias, epsilon);
  require(input.rank() >= 2 && groups >= 1 && input.size(-1) % groups == 0,
          "group_norm: the input must be [batch, ..., channels] with channels that {} groups divide, not {}", groups,
          input.shape());
  if (input.numel() == 0) return record_constant(kName, input.shape(), types.output, {input, weight, bias});
  require(input.size(0) * groups < int64_t{1} << 31, "group_norm: an input of shape {} has too many groups",
          input.shape());
  note_host_values(groups);
  const Device device = input.device();
  const GroupShape shape{input.size(0) * groups, groups, input.numel() / input.size(0) / groups, input.size(-1)};
  const GroupNormTask task{{Op::kLayerNorm, static_cast<float>(shape.size), epsilon},
                           shape,
                           cast(input, types.input),
                           weight,
                           Tensor::empty({shape.count, sizeof(RowScale)}, DType::kUInt8, device)};
  const Tensor out = empty_like(task.x);
  dispatch(device, [&](auto backend) { normalize_groups(backend, task, bias, out); });
  return record(kName, Sight::kSpreads, out, {task.x, weight, bias}, [task](Gradients& gradients) {
    const Tensor& dy = gradients.of_output();
    const Tensor dx = empty_like(task.x);
    const Tensor products = gradients.wanted(1) ? Tensor::empty(dy.shape(), DType::kFloat32, dy.device()) : Tensor();
    dispatch(dy.device(), [&](auto backend) { group_norm_gradient(backend, task, dy, dx, products); });
    gradients.set(0, dx);
    if (gradients.wanted(1)) gradients.set(1, sum_to_shape(products, {task.shape.channels}));
    if (gradients.wanted(2)) gradients.set(2, sum_to_shape(dy, {task.shape.channels}));
  });
}

}  // namespace mezzo
