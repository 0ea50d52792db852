// Builds cuDNN's execution plans for a convolution.

#include <algorithm>
#include <cmath>
#include <span>

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/device/context_cuda.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/runtime/memory/allocation.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/conv/cudnn/descriptor_cuda.h"

// Their replacement, a device properties descriptor, is missing from early releases of cuDNN 9.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
constexpr auto kGraphHandle = CUDNN_ATTR_OPERATIONGRAPH_HANDLE;
constexpr auto kPlanHandle = CUDNN_ATTR_EXECUTION_PLAN_HANDLE;
#pragma GCC diagnostic pop

namespace mezzo {
namespace {

// Without Tensor Cores, the fast engines work on transposed copies of both tensors.
int64_t workspace_limit(const ConvTask& task) {
  constexpr int64_t kUsualBytes = 256 << 20;
  if (task.dtype != DType::kFloat32 || task.tf32) return kUsualBytes;
  const int64_t elements = task.geometry.in_elements() + task.geometry.out_pixels() * task.geometry.out_channels;
  return kUsualBytes + elements * size_of(task.dtype);
}

enum Operand : uint8_t { kX = 1, kWeight, kY, kSum, kSumOfSquares };

// cuDNN lists sizes as NCHW, whatever the layout.
Descriptor tensor(Operand id, const Shape& nhwc, DType dtype) {
  cudnnDataType_t type = dtype == DType::kFloat16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
  if (dtype == DType::kFloat32) type = CUDNN_DATA_FLOAT;
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, int64_t{id})
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, int64_t{16})
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, Shape{nhwc[0], nhwc[3], nhwc[1], nhwc[2]})
      .set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64,
           Shape{nhwc[1] * nhwc[2] * nhwc[3], 1, nhwc[2] * nhwc[3], nhwc[3]})
      .finalize();
}

Descriptor convolution(const ConvAxis& rows, const ConvAxis& columns) {
  return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{2})
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, Shape{rows.padding, columns.padding})
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, Shape{rows.padding, columns.padding})
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, Shape{rows.dilation, columns.dilation})
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, Shape{rows.stride, columns.stride})
      .finalize();
}

struct PassAttributes {
  cudnnBackendDescriptorType_t operation;
  cudnnBackendAttributeName_t x, weight, y, convolution, alpha, beta;
};

// In the order of ConvPass.
constexpr PassAttributes kPassAttributes[] = {
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA},
};

Descriptor graph_of(const ConvTask& task) {
  const ConvGeometry& geometry = task.geometry;
  const PassAttributes& names = kPassAttributes[static_cast<int>(task.pass)];
  const Descriptor y = tensor(kY, geometry.y_shape(), task.dtype);
  std::vector<Descriptor> operations = {Descriptor(names.operation)
                                            .set(names.x, {tensor(kX, geometry.x_shape(), task.dtype)})
                                            .set(names.weight, {tensor(kWeight, geometry.weight_shape(), task.dtype)})
                                            .set(names.y, {y})
                                            .set(names.convolution, {convolution(geometry.rows, geometry.columns)})
                                            .set(names.alpha, CUDNN_TYPE_FLOAT, 1.0F)
                                            .set(names.beta, CUDNN_TYPE_FLOAT, 0.0F)
                                            .finalize()};
  if (task.with_sums) {
    const Shape per_channel{1, 1, 1, geometry.out_channels};
    operations.push_back(
        Descriptor(CUDNN_BACKEND_OPERATION_GEN_STATS_DESCRIPTOR)
            .set(CUDNN_ATTR_OPERATION_GENSTATS_MODE, CUDNN_TYPE_GENSTATS_MODE, CUDNN_GENSTATS_SUM_SQSUM)
            .set(CUDNN_ATTR_OPERATION_GENSTATS_MATH_PREC, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
            .set(CUDNN_ATTR_OPERATION_GENSTATS_XDESC, {y})
            .set(CUDNN_ATTR_OPERATION_GENSTATS_SUMDESC, {tensor(kSum, per_channel, DType::kFloat32)})
            .set(CUDNN_ATTR_OPERATION_GENSTATS_SQSUMDESC, {tensor(kSumOfSquares, per_channel, DType::kFloat32)})
            .finalize());
  }
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .set(kGraphHandle, CUDNN_TYPE_HANDLE, cudnn_handle())
      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations)
      .finalize();
}

std::vector<cudnnBackendNumericalNote_t> notes_of(const Descriptor& engine) {
  return engine.get<cudnnBackendNumericalNote_t>(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE);
}

// An engine must compute what the precision table says. Transforms would spread one inf over its neighbours.
bool is_allowed(const Descriptor& engine, const ConvTask& task) {
  return std::ranges::none_of(notes_of(engine), [&](cudnnBackendNumericalNote_t note) {
    switch (note) {
      case CUDNN_NUMERICAL_NOTE_TENSOR_CORE:
        return task.dtype == DType::kFloat32 && !task.tf32;
      case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC:
        return execution().deterministic;
      case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
      case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION:
      case CUDNN_NUMERICAL_NOTE_FFT:
      case CUDNN_NUMERICAL_NOTE_WINOGRAD:
      case CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4:
      case CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6:
      case CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13:
        return true;
      default:
        return false;
    }
  });
}

bool is_compiled_at_run_time(const Descriptor& engine) {
  const auto notes = engine.get<cudnnBackendBehaviorNote_t>(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE);
  return std::ranges::count(notes, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) > 0;
}

WithSums execute(const Descriptor& plan, int64_t workspace_bytes, const ConvTask& task) {
  WithSums result = task.new_result();
  const auto operand = [&](ConvPass writer, const Tensor& input) {
    return (task.pass == writer ? result.values : input).data();
  };
  std::vector<int64_t> ids = {kX, kWeight, kY};
  std::vector<void*> addresses = {operand(ConvPass::kInputGradient, task.x),
                                  operand(ConvPass::kWeightGradient, task.weight),
                                  operand(ConvPass::kForward, task.dy)};
  if (task.with_sums) {
    auto* sums = result.partial_sums.data<float>();
    ids.insert(ids.end(), {kSum, kSumOfSquares});
    addresses.insert(addresses.end(), {sums, sums + task.geometry.out_channels});
  }
  const Workspace workspace(task.device, workspace_bytes);
  plan.execute(Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
                   .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, ids)
                   .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses)
                   .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace.data())
                   .finalize());
  return result;
}

// cuDNN says that it cannot do something by failing.
template <class Work>
auto attempt(Work work) -> decltype(work()) {
  try {
    return work();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const MachineError&) {
    return {};
  }
}

// `describe` tells a new plan what it is.
template <class Describe>
std::optional<ConvCandidate> build(const ConvTask& task, const std::string& name, Describe describe) {
  return attempt([&]() -> std::optional<ConvCandidate> {
    Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    describe(plan.set(kPlanHandle, CUDNN_TYPE_HANDLE, cudnn_handle()));
    const int64_t workspace_bytes = plan.finalize().get_integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
    if (workspace_bytes > workspace_limit(task)) return std::nullopt;
    const auto save = [plan] {
      const auto json =
          attempt([&] { return plan.get<char>(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR); });
      return std::string(json.begin(), json.end());
    };
    return ConvCandidate{name, [=](const ConvTask& of) { return execute(plan, workspace_bytes, of); }, save};
  });
}

using NamedConfigs = std::vector<std::pair<std::string, Descriptor>>;

NamedConfigs suggest(const ConvTask& task, cudnnBackendHeurMode_t mode, bool may_compile) {
  constexpr int64_t kMaxSuggestions = 48;
  const std::vector<Descriptor> configs =
      Descriptor(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
          .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, {graph_of(task)})
          .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
          .finalize()
          .get_parts(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, kMaxSuggestions);
  NamedConfigs allowed;
  for (const Descriptor& config : configs) {
    const Descriptor engine = config.get_parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
    if (!is_allowed(engine, task) || (!may_compile && is_compiled_at_run_time(engine))) continue;
    // The engines that are compiled for a fusion carry no such note.
    const bool tensor_cores =
        task.with_sums || std::ranges::count(notes_of(engine), CUDNN_NUMERICAL_NOTE_TENSOR_CORE) > 0;
    allowed.emplace_back(
        fmt::format("cuDNN engine {}, suggestion {}{}", engine.get_integer(CUDNN_ATTR_ENGINE_GLOBAL_INDEX),
                    allowed.size() + 1, tensor_cores ? "" : kOnCudaCores),
        config);
  }
  return allowed;
}

// cuDNN 9's notes leave things out: one forward engine stores 0 for -inf, which would hide an overflow, and one for the
// weight's gradient transforms. So each plan is tried on operands whose every product overflows to -inf. A transform
// takes differences of those, which are NaN.
class OverflowProbe {
 public:
  explicit OverflowProbe(ConvTask task) : task_(std::move(task)) {
    const float large = task_.dtype == DType::kFloat16 ? 0x1p8F : 0x1p64F;
    const auto full = [&](ConvPass writer, const Shape& shape, float value) {
      return task_.pass == writer ? Tensor() : Tensor::full(shape, value, task_.dtype, task_.device);
    };
    const ConvGeometry& geometry = task_.geometry;
    task_.x = full(ConvPass::kInputGradient, geometry.x_shape(), task_.pass == ConvPass::kForward ? large : -large);
    task_.weight = full(ConvPass::kWeightGradient, geometry.weight_shape(), -large);
    task_.dy = full(ConvPass::kForward, geometry.y_shape(), large);
  }

  bool rules_out(const ConvCandidate& candidate) const {
    return attempt([&] {
      const Tensor total = Tensor::empty({}, DType::kFloat32, task_.device);
      sum_rows(Cuda{}, candidate.run(task_).values, total);
      return total.item() != -INFINITY;
    });
  }

 private:
  ConvTask task_;
};

// Unless no filter tap ever meets the input: then every result is 0.
bool has_products(const ConvAxis& axis) {
  for (int64_t tap = 0; tap < axis.filter; ++tap) {
    const int64_t offset = tap * axis.dilation - axis.padding;
    const int64_t first = offset >= 0 ? 0 : ceil_div(-offset, axis.stride);
    if (first < axis.out_length() && first * axis.stride + offset < axis.length) return true;
  }
  return false;
}

// The first `limit` that build. Some engines compile their kernel here, so they are built side by side.
ConvCandidates build_first(std::span<const NamedConfigs::value_type> configs, size_t limit, const ConvTask& task) {
  const BesideRecording beside;
  std::optional<OverflowProbe> probe;
  if (!configs.empty() && has_products(task.geometry.rows) && has_products(task.geometry.columns)) probe.emplace(task);
  ConvCandidates candidates;
  while (!configs.empty() && candidates.size() < limit) {
    std::vector<std::optional<ConvCandidate>> built(std::min(configs.size(), limit - candidates.size()));
    parallel_for(std::ssize(built), 1, [&](int64_t i, int64_t) {
      activate(Cuda{}, task.device.index());
      built[i] = build(task, configs[i].first, [&](Descriptor& plan) {
        plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, {configs[i].second});
      });
    });
    for (std::optional<ConvCandidate>& candidate : built) {
      if (candidate && !(probe && probe->rules_out(*candidate))) candidates.push_back(*std::move(candidate));
    }
    configs = configs.subspan(built.size());
  }
  return candidates;
}

}  // namespace

ConvCandidates cudnn_candidates(Cuda, const ConvTask& task, size_t limit, bool may_compile) {
  const bool can_sum = task.pass == ConvPass::kForward && is_half(task.dtype) && task.geometry.out_channels % 8 == 0 &&
                       task.geometry.groups == 1;
  if (task.with_sums && !can_sum) return {};
  cudnn_handle();  // a missing library must not pass for a missing kernel
  const auto from = [&](cudnnBackendHeurMode_t mode) {
    return build_first(attempt([&] { return suggest(task, mode, may_compile); }), limit, task);
  };
  ConvCandidates candidates = from(CUDNN_HEUR_MODE_A);
  return candidates.empty() && !task.with_sums && may_compile ? from(CUDNN_HEUR_MODE_FALLBACK) : candidates;
}

std::optional<ConvCandidate> restore_cudnn(const ConvTask& task, const std::string& name, const std::string& saved) {
  if (saved.empty()) return std::nullopt;
  return build(task, name, [&](Descriptor& plan) {
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
             std::vector<char>(saved.begin(), saved.end()));
  });
}

}  // namespace mezzo
