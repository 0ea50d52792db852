#include <map>

#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/device/context_cuda.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/runtime/memory/allocation.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/attention/cudnn_frontend.h"
#include "mezzo/ops/attention/fused.h"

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
  kOfValues,
  kSeed,
  kOffset
};

void check(const fe::error_t& status) {
  require<MachineError>(status.code == fe::error_code_t::OK, "cuDNN's attention: {}", status.err_msg);
}

Shape statistics_shape(const FusedTask& task) {
  const Shape& queries = task.inputs[0].shape;
  return {queries[0], queries[1], queries[2], 1};
}

void* address_of(const Tensor& base, const Layout& layout = {}) {
  return base.data<std::byte>() + layout.offset * size_of(base.dtype());
}

// One direction.
class Plan {
 public:
  Plan(const FusedTask& task, bool backward) {
    if (cuda_context().is_planned) return;
    const auto& [queries, keys, values] = task.inputs;
    graph_.set_io_data_type(queries.base.dtype() == DType::kFloat16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    const Port q = input(kQueries, queries.shape, queries.layout);
    const Port k = input(kKeys, keys.shape, keys.layout);
    const Port v = input(kValues, values.shape, values.layout);
    const Layout of_statistics{strides_of(statistics_shape(task))};
    if (backward) {
      const Port statistics = input(kStatistics, statistics_shape(task), of_statistics);
      statistics->set_data_type(fe::DataType_t::FLOAT);
      const auto [dq, dk, dv] = graph_.sdpa_backward(
          q, k, v, input(kOutput, queries.shape, task.of_output), input(kDy, queries.shape, task.of_output), statistics,
          attributes<fe::graph::SDPA_backward_attributes>(task).set_deterministic_algorithm(execution().deterministic));
      output(dq, kOfQueries, queries.shape, task.of_gradients[0].layout);
      output(dk, kOfKeys, keys.shape, task.of_gradients[1].layout);
      output(dv, kOfValues, values.shape, task.of_gradients[2].layout);
    } else {
      const auto [y, statistics] =
          graph_.sdpa(q, k, v, attributes<fe::graph::SDPA_attributes>(task).set_generate_stats(true));
      output(y, kOutput, queries.shape, task.of_output);
      output(statistics, kStatistics, statistics_shape(task), of_statistics);
      statistics->set_data_type(fe::DataType_t::FLOAT);
    }
    check(graph_.build(cudnn_handle(), {fe::HeurMode_t::A}));
    check(graph_.get_workspace_size(workspace_bytes_));
  }

  void run(const FusedTask& task, const FusedAttention::Result& result,
           std::unordered_map<int64_t, void*> addresses) const {
    addresses.insert({{kOutput, address_of(result.output)}, {kStatistics, address_of(result.statistics)}});
    for (int i = 0; i < 3; ++i) addresses[kQueries + i] = address_of(task.inputs[i].base, task.inputs[i].layout);
    if (task.bias.defined()) addresses[kBias] = address_of(task.bias);
    if (task.rule.key.defined()) addresses[kSeed] = addresses[kOffset] = address_of(task.rule.key);
    if (plan_launch({"cuDNN"})) return;
    const Workspace workspace(result.output.device(), workspace_bytes_);
    check(graph_.execute(cudnn_handle(), addresses, workspace.data()));
  }

 private:
  Port input(Operand id, const Shape& shape, const Layout& layout) {
    return graph_.tensor(fe::graph::Tensor_attributes().set_uid(id).set_dim(shape).set_stride(layout.strides));
  }

  static void output(const Port& port, Operand id, const Shape& shape, const Layout& layout) {
    port->set_output(true).set_uid(id).set_dim(shape).set_stride(layout.strides);
  }

  template <class Attributes>
  Attributes attributes(const FusedTask& task) {
    Attributes made;
    made.set_attn_scale(task.rule.scale);
    if (task.rule.causal)
      task.rule.diagonal == 0 ? made.set_causal_mask(true) : made.set_causal_mask_bottom_right(true);
    if (task.rule.key.defined()) {
      const auto number = [&](Operand id) {
        Port port = input(id, {1, 1, 1, 1}, {{1, 1, 1, 1}});
        port->set_data_type(fe::DataType_t::INT64);
        return port;
      };
      made.set_dropout(task.rule.dropout, number(kSeed), number(kOffset));
    }
    if (!task.bias.defined()) return made;
    const int64_t queries = task.inputs[0].shape[2];
    Shape strides = strides_of(task.bias.shape());
    if (task.bias.size(2) < queries) strides[2] = 0;
    return made.set_bias(
        input(kBias, {task.bias.size(0), task.bias.size(1), queries, task.inputs[1].shape[2]}, {strides}));
  }

  fe::graph::Graph graph_;
  int64_t workspace_bytes_ = 0;
};

class Plans final : public FusedAttention {
 public:
  Plans(const FusedTask& task, bool with_backward) : forward_(task, false) {
    if (with_backward) backward_.emplace(task, true);
  }

  Sums run(const FusedTask& task, const Result& result, const Tensor& dy,
           const std::array<Tensor, 3>& gradients) const override {
    std::unordered_map<int64_t, void*> addresses;
    if (dy.defined()) {
      addresses[kDy] = address_of(dy);
      for (int i = 0; i < 3; ++i) addresses[kOfQueries + i] = address_of(gradients[i], task.of_gradients[i].layout);
    }
    (dy.defined() ? *backward_ : forward_).run(task, result, std::move(addresses));
    return {};
  }
  std::string_view name() const override { return "cuDNN's fused attention"; }

 private:
  Plan forward_;
  std::optional<Plan> backward_;
};

}  // namespace

std::shared_ptr<const FusedAttention> cudnn_attention(Cuda, const FusedTask& task, bool with_backward) {
  const auto& [queries, keys, values] = task.inputs;
  const std::string problem = fmt::format("attention {} {} over {}, scale {}{}{}{}{}", name_of(queries.base.dtype()),
                                          queries.shape, keys.shape, task.rule.scale,
                                          !task.rule.causal         ? ""
                                          : task.rule.diagonal == 0 ? ", causal"
                                                                    : ", causal to the last key",
                                          task.bias.defined() ? fmt::format(", mask {}", task.bias.shape()) : "",
                                          task.rule.key.defined() ? fmt::format(", dropout {}", task.rule.dropout) : "",
                                          with_backward ? ", with backward" : "");
  const std::vector strides = {queries.layout.strides, keys.layout.strides, values.layout.strides,
                               task.of_gradients[0].layout.strides};
  const std::tuple key(problem, strides, cuda_context().index, execution().deterministic);
  auto& chosen =
      thread_context().kept<std::map<std::remove_const_t<decltype(key)>, std::shared_ptr<const FusedAttention>>>();
  if (const auto found = chosen.find(key); found != chosen.end()) return found->second;

  std::shared_ptr<const FusedAttention> plans;
  if (!cuda_context().is_planned) cudnn_handle();  // a missing library must not pass for a missing kernel
  try {
    require<MachineError>(std::max(task.batch(), task.heads()) < 1 << 16, "cuDNN takes under 65,536 samples and heads");
    require<MachineError>(task.rule.diagonal >= 0, "some queries see no key");
    // It gives the keys beyond the last a score of 0, whose weight overflows where the real scores are very low.
    require<MachineError>(!with_backward || !task.bias.defined() || task.keys() % 128 != 64,
                          "cuDNN's gradients can be wrong with a mask at this length");
    plans = std::make_shared<Plans>(task, with_backward);
    note_kernel_choice({problem, std::string(plans->name()), "first by its heuristics"});
  } catch (const MachineError& error) {
    note_kernel_choice({problem, "products and softmax in FP32", error.what()});
  }
  return chosen[key] = plans;
}

}  // namespace mezzo
