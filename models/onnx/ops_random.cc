#include "mezzo/models/onnx/node.h"

#include <algorithm>

#include "mezzo/framework/tensor/random.h"
#include "mezzo/ops/dropout/dropout.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

// It follows the model's mode, unless the file turns it off.
OnnxValues dropout_value(NodeCall& call) {
  const OnnxValue& x = call[0];
  const float ratio = call.is_training && call.integer_at(2, "", 1) != 0 ? call.real_at(1, "ratio", 0.5F) : 0;
  if (!call.wants(1)) return {ratio == 0 ? x : OnnxValue(dropout(x.dense(), ratio), x.order())};
  const Tensor factors = dropout(Tensor::full(x.shape(), 1, DType::kFloat32, call.device), ratio);
  return {x.plain() * factors, factors.to(DType::kBool)};
}

// Its inputs are x, a tensor of the mask's shape, the share that is kept and, if there is one, the divisor.
OnnxValue drop_path_value(NodeCall& call) {
  const OnnxValue& x = call[0];
  if (!call.is_training) return x;
  const Shape& mask = call[1].shape();
  const float kept = call.real_at(2);
  const float divisor = call.real_at(3, "", 1);
  const bool is_of_samples = x.rank() > 0 && x.order()[0] == 0 && call[1].rank() == x.rank() && mask[0] == x.size(0) &&
                             call[1].numel() == mask[0];
  if (is_of_samples && std::abs(kept - divisor) < 1e-6F) return {drop_path(x.dense(), 1 - kept), x.order()};
  return combine({x, (rand(mask, call.device) < kept) / divisor},
                 [](const std::vector<Tensor>& in) { return in[0] * cast(in[1], in[0].dtype()); });
}

Tensor uniform_like(const NodeCall& call, const Shape& shape) {
  return rand(shape, call.device) * (call.real("high", 1) - call.real("low", 0)) + call.real("low", 0);
}
Tensor normal_like(const NodeCall& call, const Shape& shape) {
  return randn(shape, call.device) * call.real("scale", 1) + call.real("mean", 0);
}

}  // namespace

OnnxOps random_ops() {
  using Call = const NodeCall&;
  return {
      {"Dropout", {dropout_value, 3, 2}},
      {".DropPath", {drop_path_value, 4}},
      {"RandomUniform", {[](Call call) { return uniform_like(call, call.integers("shape")); }, 0}},
      {"RandomUniformLike", {[](Call call) { return uniform_like(call, call[0].shape()); }, 1}},
      {"RandomNormal", {[](Call call) { return normal_like(call, call.integers("shape")); }, 0}},
      {"RandomNormalLike", {[](Call call) { return normal_like(call, call[0].shape()); }, 1}},
  };
}

}  // namespace mezzo
