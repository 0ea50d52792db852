#include "mezzo/ops/batch_norm/batch_norm.h"
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/ops/batch_norm/task.h"

namespace mezzo {
namespace {

void check(const Tensor& x, const Tensor& weight, const Tensor& bias, const BatchNormOptions& options) {
  require(x.rank() >= 2, "batch_norm: the input must be [batch, ..., channels], not {}", x.shape());
  const auto check_vector = [&](std::string_view name, const Tensor& vector) {
    require(vector.defined(), "batch_norm: {} is missing", name);
    require(vector.shape() == Shape{x.size(-1)} && vector.dtype() == DType::kFloat32 && vector.device() == x.device(),
            "batch_norm: for an input of shape {} on {}, {} must be fp32 [{}] there, not {} {} on {}", x.shape(),
            x.device().name(), name, x.size(-1), name_of(vector.dtype()), vector.shape(), vector.device().name());
  };
  check_vector("weight", weight);
  check_vector("bias", bias);
  if (!options.training || options.running_mean.defined() || options.running_variance.defined()) {
    check_vector("running_mean", options.running_mean);
    check_vector("running_variance", options.running_variance);
  }
  require(!options.training || x.numel() == 0 || x.numel() > x.size(-1),
          "batch_norm: training needs more than one value per channel, but the input has shape {}; use a larger batch",
          x.shape());
  require(options.epsilon > 0 && std::isfinite(options.epsilon), "batch_norm: epsilon must be above 0, not {}",
          options.epsilon);
  require(options.momentum >= 0 && options.momentum <= 1, "batch_norm: momentum must be from 0 to 1, not {}",
          options.momentum);
}

}  // namespace

Tensor batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, const BatchNormOptions& options) {
  if (is_graph_read())
    return as_node(
        {"batch_norm",
         {x, weight, bias, options.running_mean, options.running_variance},
         {{"training", int64_t{options.training}}, {"momentum", options.momentum}, {"epsilon", options.epsilon}}},
        [&] { return batch_norm(x, weight, bias, options); });
  check(x, weight, bias, options);
  const DType dtype = types_for(Op::kBatchNorm, {x}).input;
  if (x.numel() == 0) return record_constant(name_of(Op::kBatchNorm), x.shape(), dtype, {x, weight, bias});
  const Statistics statistics{{cast(x, dtype)},         weight,           bias,           options.running_mean,
                              options.running_variance, options.momentum, options.epsilon};
  if (Tensor result = options.training ? fused(BatchNormCall{statistics}) : Tensor(); result.defined()) return result;
  return submit(prepare_norm(statistics, options.training));
}

}  // namespace mezzo
