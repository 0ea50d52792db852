#include "mezzo/ops/row_norm/row_norm.h"

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/ops/row_norm/checks.h"
#include "mezzo/ops/row_norm/task.h"

namespace mezzo {
namespace {

Tensor normalize(Op op, const Tensor& input, const Tensor& weight, const Tensor& bias, float epsilon) {
  if (is_graph_read())
    return as_node({name_of(op), {input, weight, bias}, {{"epsilon", epsilon}}},
                   [&] { return normalize(op, input, weight, bias, epsilon); });
  const OpTypes types = types_for(op, {input});
  check_norm(op, input, weight, bias, epsilon);
  if (input.numel() == 0) return record_constant(name_of(op), input.shape(), types.output, {input, weight, bias});
  return submit_row_norm({op, static_cast<float>(input.size(-1)), epsilon}, cast(input, types.input), weight, bias);
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float epsilon) {
  return normalize(Op::kLayerNorm, x, weight, bias, epsilon);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, float epsilon) {
  return normalize(Op::kRmsNorm, x, weight, {}, epsilon);
}

Tensor l2_normalize(const Tensor& x, float epsilon) { return normalize(Op::kL2Normalize, x, {}, {}, epsilon); }

void check_norm(Op op, const Tensor& input, const Tensor& weight, const Tensor& bias, float epsilon) {
  const Device device = input.device();
  require(input.rank() >= 1, "{}: a scalar has no axis to take it over", name_of(op));
  require(epsilon > 0 && std::isnormal(epsilon), "{}: epsilon must be above 0, not {}", name_of(op), epsilon);
  const int64_t width = input.size(-1);
  for (const Tensor& vector : {weight, bias}) {
    if (!vector.defined()) continue;
    require(vector.shape() == Shape{width} && vector.dtype() == DType::kFloat32 && vector.device() == device,
            "{}: for an input of shape {} on {}, weight and bias must be fp32 [{}] there, not {} {} on {}", name_of(op),
            input.shape(), device.name(), width, name_of(vector.dtype()), vector.shape(), vector.device().name());
  }
}

}  // namespace mezzo
