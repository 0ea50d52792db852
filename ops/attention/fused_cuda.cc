#include <map>

#include "mezzo/framework/runtime/allocation.h"
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/context_cuda.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/attention/cudnn_frontend.h"
#include "mezzo/ops/attention/fused.h"
#include "mezzo/ops/matmul/routes.h"

namespace mezzo {
namespace {

namespace fe = cudnn_frontend;
using Port = std::shared_ptr<fe::graph::Tensor_attributes>;

enum Operand : uint8_t {
  kQueries = 1,
  kKeys,
  kValues,
  kBias,
  kOutput,
  kStatistics,
  kDy,
  kOfQueries,
  kOfKeys,
  kOfValues
};

void check(const fe::error_t& status) {
  require<MachineError>(status.code == fe::error_code_t::OK, "cuDNN's attention: {}", status.err_msg);
}

Shape statistics_shape(const AttentionTask& task) {
  return {task.queries.size(0), task.queries.size(1), task.queries.size(2), 1};
}

// One direction.
class Plan {
 public:
  Plan(const AttentionTask& task, bool backward) : products_(backward ? 5 : 2) {
    graph_.set_io_data_type(task.queries.dtype() == DType::kFloat16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    const Shape& of_queries = task.queries.shape();
    const Shape& of_keys = task.keys.shape();
    const Port q = input(kQueries, of_queries);
    const Port k = input(kKeys, of_keys);
    const Port v = input(kValues, of_keys);
    if (backward) {
      const Port statistics = input(kStatistics, statistics_shape(task));
      statistics->set_data_type(fe::DataType_t::FLOAT);
      const auto [dq, dk, dv] = graph_.sdpa_backward(
          q, k, v, input(kOutput, of_queries), input(kDy, of_queries), statistics,
          attributes<fe::graph::SDPA_backward_attributes>(task).set_deterministic_algorithm(execution().deterministic));
      output(dq, kOfQueries, of_queries);
      output(dk, kOfKeys, of_keys);
      output(dv, kOfValues, of_keys);
    } else {
      const auto [y, statistics] =
          graph_.sdpa(q, k, v, attributes<fe::graph::SDPA_attributes>(task).set_generate_stats(true));
      output(y, kOutput, of_queries);
      output(statistics, kStatistics, statistics_shape(task));
      statistics->set_data_type(fe::DataType_t::FLOAT);
    }
    check(graph_.build(cudnn_handle(), {fe::HeurMode_t::A}));
    check(graph_.get_workspace_size(workspace_bytes_));
  }

  void run(const AttentionTask& task, std::map<Operand, Tensor> tensors) const {
    const Device device = task.queries.device();
    tensors.insert({{kQueries, task.queries}, {kKeys, task.keys}, {kValues, task.values}, {kBias, task.bias}});
    dispatch(device, [&](auto) {
      std::unordered_map<int64_t, void*> addresses;
      for (const auto& [operand, tensor] : tensors) {
        if (tensor.defined()) addresses[operand] = tensor.data();
      }
      const Workspace workspace(device, workspace_bytes_);
      check(graph_.execute(cudnn_handle(), addresses, workspace.data()));
      if (thread_context().watcher == nullptr) return;
      const double flops = 2.0 * products_ * static_cast<double>(task.queries.numel() * task.keys.size(2));
      thread_context().watcher->note(
          {task.causal ? flops / 2 : flops, math_of(task.queries.dtype(), false), true, "cuDNN's fused attention"});
    });
  }

 private:
  Port input(Operand id, const Shape& shape) {
    return graph_.tensor(fe::graph::Tensor_attributes().set_uid(id).set_dim(shape).set_stride(strides_of(shape)));
  }

  static void output(const Port& port, Operand id, const Shape& shape) {
    port->set_output(true).set_uid(id).set_dim(shape).set_stride(strides_of(shape));
  }

  template <class Attributes>
  Attributes attributes(const AttentionTask& task) {
    Attributes made;
    made.set_attn_scale(task.scale).set_causal_mask(task.causal);
    if (!task.bias.defined()) return made;
    const Port bias = input(kBias, task.bias.shape());
    Shape strides = strides_of(task.bias.shape());
    if (task.bias.size(2) < task.queries.size(2)) strides[2] = 0;
    bias->set_dim({task.bias.size(0), task.bias.size(1), task.queries.size(2), task.keys.size(2)}).set_stride(strides);
    return made.set_bias(bias);
  }

  fe::graph::Graph graph_;
  int products_;
  int64_t workspace_bytes_ = 0;
};

class Plans final : public FusedAttention {
 public:
  Plans(const AttentionTask& task, bool with_backward) : forward_(task, false) {
    if (with_backward) backward_.emplace(task, true);
  }

  Result forward(const AttentionTask& task) const override {
    Result result{empty_like(task.queries),
                  Tensor::empty(statistics_shape(task), DType::kFloat32, task.queries.device())};
    forward_.run(task, {{kOutput, result.output}, {kStatistics, result.statistics}});
    return result;
  }

  std::array<Tensor, 3> backward(const AttentionTask& task, const Result& result, const Tensor& dy) const override {
    std::array all = {empty_like(task.queries), empty_like(task.keys), empty_like(task.values)};
    backward_->run(task, {{kOutput, result.output},
                          {kStatistics, result.statistics},
                          {kDy, dy},
                          {kOfQueries, all[0]},
                          {kOfKeys, all[1]},
                          {kOfValues, all[2]}});
    return all;
  }

 private:
  Plan forward_;
  std::optional<Plan> backward_;
};

}  // namespace

std::shared_ptr<const FusedAttention> fused_attention(Cuda, const AttentionTask& task, bool with_backward) {
  const std::string problem = fmt::format(
      "attention {} {} over {} keys, scale {}{}{}{}", name_of(task.queries.dtype()), task.queries.shape(),
      task.keys.size(2), task.scale, task.causal ? ", causal" : "",
      task.bias.defined() ? fmt::format(", mask {}", task.bias.shape()) : "", with_backward ? ", with backward" : "");
  const std::tuple key(problem, cuda_context().index, execution().deterministic);
  auto& chosen =
      thread_context().kept<std::map<std::remove_const_t<decltype(key)>, std::shared_ptr<const FusedAttention>>>();
  if (const auto found = chosen.find(key); found != chosen.end()) return found->second;

  cudnn_handle();  // a missing library must not pass for a missing kernel
  std::shared_ptr<const FusedAttention> plans;
  try {
    plans = std::make_shared<Plans>(task, with_backward);
    note_kernel_choice({problem, "cuDNN's fused attention", "first by its heuristics"});
  } catch (const MachineError& error) {
    note_kernel_choice({problem, "products and softmax in FP32", error.what()});
  }
  return chosen[key] = plans;
}

}  // namespace mezzo
