// Chooses how each convolution runs on a GPU: by timing the candidates once, and keeping the winner on disk.

#include <algorithm>
#include <map>
#include <sstream>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/device/context_cuda.h"
#include "mezzo/framework/runtime/device/plan_cache.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/matmul/routes.h"
#include "mezzo/ops/matmul/timing_cuda.h"

namespace mezzo {
namespace {

// Raise it when a change to our kernels makes saved timings stale.
constexpr int kKernelRevision = 12;

// Building and trying a plan takes milliseconds. For a pass of a few microseconds, a later one seldom wins.
size_t cudnn_plans_to_time(const ConvTask& task) {
  const ConvGeometry& geometry = task.geometry;
  const int64_t elements = geometry.in_elements() + geometry.out_pixels() * geometry.out_channels;
  return is_half(task.dtype) && geometry.flops() < 2e9 && elements < 1 << 24 ? 3 : 12;
}

std::string describe(const ConvTask& task) {
  const auto& [batch, rows, columns, in, out, groups] = task.geometry;
  constexpr std::string_view kPasses[] = {"forward", "input gradient", "weight gradient"};
  const BackwardEpilogue& epilogue = task.epilogue;
  std::string extras;
  for (const auto& [holds, words] :
       {std::pair{task.coefficients.defined(), " through a norm"},
        {task.with_sums, " + sums"},
        {task.with_sums && task.pass == ConvPass::kInputGradient && !epilogue.x.defined(), " of g alone"},
        {epilogue.other.defined(), ", add"},
        {task.sparse_addend.defined(), ", sparse add"},
        {epilogue.mask.defined(), ", mask"},
        {epilogue.relu_from_x, ", relu"}})
    extras += holds ? words : "";
  return fmt::format("conv {} {}x{}x{}x{} to {}, filter {}x{} stride {}x{} pad {}x{} dilation {}x{} groups {}, {}{}",
                     task.tf32 ? "tf32" : name_of(task.dtype), batch, rows.length, columns.length, in, out, rows.filter,
                     columns.filter, rows.stride, columns.stride, rows.padding, columns.padding, rows.dilation,
                     columns.dilation, groups, kPasses[static_cast<int>(task.pass)], extras);
}

ConvCandidates allowed_own_candidates(const ConvTask& task) {
  const bool forbidden = execution().conv_kernels == ConvKernels::kCudnn && !task.must_stream();
  return forbidden ? ConvCandidates() : own_candidates(Cuda{}, task);
}

bool wants_own_kernel(const ConvTask& task) {
  return execution().conv_kernels == ConvKernels::kMezzo || task.must_stream();
}

ConvCandidate two_kernels() {
  return {"the plain pass, then the sums", [](const ConvTask& task) { return convolve_then_sum(Cuda{}, task); }};
}

// All but cuDNN's, which are slow to list.
ConvCandidates ready_candidates(const ConvTask& task) {
  ConvCandidates candidates = allowed_own_candidates(task);
  if (wants_own_kernel(task) && !candidates.empty()) return candidates;
  if (task.with_sums) {
    candidates.push_back(two_kernels());
  } else if (execution().conv_kernels == ConvKernels::kFastest) {
    std::ranges::move(patch_candidates(Cuda{}, task), std::back_inserter(candidates));
  }
  return candidates;
}

struct Choice {
  ConvCandidate candidate;
  std::string reason;
};

[[noreturn]] void fail_for_lack_of_kernels(const ConvTask& task) {
  fail<MachineError>("cuDNN {} has no kernel for {}", cudnn_version(), describe(task));
}

WithSums plan_cudnn(const ConvTask& task) {
  const WithSums result = task.new_result();
  plan_library_call("cuDNN",
                    {task.x, task.pass == ConvPass::kWeightGradient ? Tensor() : task.weight, task.dy, result.values});
  return result;
}

Choice choose_by_rule(const ConvTask& task) {
  const ConvGeometry& geometry = task.geometry;
  const ConvCandidates own = allowed_own_candidates(task);
  const int64_t depth = task.pass == ConvPass::kForward ? geometry.in_channels : geometry.out_channels;
  const bool is_shallow = depth * geometry.rows.filter * geometry.columns.filter <= 576;
  const bool suits_ours = geometry.in_channels <= 32 || geometry.groups > 1 ||
                          (task.with_sums && is_shallow && !warpgroup_candidates(Cuda{}, task).empty());
  // A plan stands for a tuned run, where a kernel that takes the sums mostly wins.
  const bool is_likely = cuda_context().is_planned && task.with_sums && !execution().deterministic;
  if (!own.empty() && (suits_ours || is_likely || wants_own_kernel(task))) return {own.front(), "by rule"};
  if (task.with_sums) return {two_kernels(), "by rule"};
  if (cuda_context().is_planned) return {{"cuDNN", plan_cudnn}, "by rule"};
  const ConvCandidates cudnn = cudnn_candidates(Cuda{}, task, 1);
  if (cudnn.empty()) fail_for_lack_of_kernels(task);
  return {cudnn.front(), "by rule"};
}

// cuDNN takes up to a second to compile a plan, and on compute capability 9.0 those gain next to nothing beside ours.
// Its other depthwise kernels are ten times slower than ours, but for small filters on whole packs. For a plain GEMM it
// gains a few microseconds at most over cuBLAS, and a DenseNet has so many that its plans slow the first step by
// seconds.
ConvCandidates cudnn_rivals(const ConvTask& task, const ConvCandidates& ready) {
  const auto& [batch, rows, columns, in, out, groups] = task.geometry;
  const bool is_gemm = is_half(task.dtype) && rows.filter * columns.filter == 1 &&
                       (in | out) % kTensorCoreMultiple == 0 && execution().conv_kernels == ConvKernels::kFastest &&
                       !patch_candidates(Cuda{}, task).empty();
  const bool is_covered = cuda_context().capability == 90 &&
                          (task.with_sums ? ready.size() > 1 : is_gemm || (groups > 1 && !ready.empty()));
  const bool may_win = !task.with_sums && !is_gemm && task.pass != ConvPass::kWeightGradient && rows.filter <= 3 &&
                       in == out && in % kTensorCoreMultiple == 0;
  if ((is_covered && !may_win) || (wants_own_kernel(task) && !ready.empty())) return {};
  return cudnn_candidates(Cuda{}, task, is_covered ? 3 : cudnn_plans_to_time(task), !is_covered);
}

Choice choose_by_timing(ConvTask task) {
  // Or a kernel's early work would hide behind its own last run, which is longer than what precedes it in a step.
  task.weight_dates_from = task.operands_date_from = ConvTask::kUndated;
  ConvCandidates candidates = ready_candidates(task);
  std::ranges::move(cudnn_rivals(task, candidates), std::back_inserter(candidates));
  // A small pass runs otherwise between its neighbours than alone. The better guess then mostly wins a tie within a
  // microsecond.
  constexpr double kNearTie = 1;
  std::multimap<double, const ConvCandidate*> by_time;
  const ConvCandidate* winner = nullptr;
  double best = INFINITY;
  std::exception_ptr failure;
  for (const ConvCandidate& candidate : candidates) {
    try {
      const double time = time_in_microseconds([&] { candidate.run(task); }, best);
      by_time.emplace(time, &candidate);
      if (time < best - kNearTie) std::tie(best, winner) = std::pair(time, &candidate);
    } catch (const MachineError&) {
      failure = std::current_exception();  // another may need less workspace
    }
  }
  if (winner == nullptr && failure) std::rethrow_exception(failure);
  if (winner == nullptr) fail_for_lack_of_kernels(task);
  std::string reason = fmt::format("{:.1f} us, {}the fastest of {}", best,
                                   winner == by_time.begin()->second ? "" : "about as fast as ", by_time.size());
  const auto rival = std::ranges::find_if(
      by_time, [&](const auto& entry) { return !entry.second->name.starts_with(winner->name.substr(0, 4)); });
  if (rival != by_time.end()) reason += fmt::format("; {} took {:.1f} us", rival->second->name, rival->first);
  return {*winner, reason};
}

// An entry is the candidate's name, the reason and its saved state, a line each.
std::optional<Choice> restore(const ConvTask& task, const std::string& entry) {
  std::istringstream lines(entry);
  std::string name;
  std::string reason;
  std::getline(std::getline(lines, name), reason);
  const ConvCandidates ready = ready_candidates(task);
  if (const auto found = std::ranges::find(ready, name, &ConvCandidate::name); found != ready.end())
    return Choice{*found, reason};
  const std::optional<ConvCandidate> cudnn = restore_cudnn(task, name, {std::istreambuf_iterator(lines), {}});
  return cudnn ? std::optional(Choice{*cudnn, reason}) : std::nullopt;
}

Choice choose(const ConvTask& task, const std::string& problem) {
  if (!may_time_kernels()) return choose_by_rule(task);
  if (execution().conv_kernels != ConvKernels::kFastest) return choose_by_timing(task);

  const PlanCache cache;
  const std::string key =
      fmt::format("{}, {} SMs, CUDA {}, cuDNN {}, kernels {}: {}", cuda_context().gpu.name, cuda_context().sm_count,
                  CUDART_VERSION, cudnn_version(), kKernelRevision, problem);
  if (const std::optional<std::string> entry = cache.find(key)) {
    if (std::optional<Choice> choice = restore(task, *entry)) return *std::move(choice);
  }
  Choice choice = choose_by_timing(task);
  const ConvCandidate& winner = choice.candidate;
  cache.store(key, fmt::format("{}\n{}\n{}", winner.name, choice.reason, winner.save ? winner.save() : ""));
  return choice;
}

}  // namespace

WithSums convolve(Cuda, const ConvTask& task) {
  const std::string problem = describe(task);
  const std::tuple key(problem, task.device.index(), execution().deterministic, execution().conv_kernels);
  auto& chosen = thread_context().kept<std::map<std::remove_const_t<decltype(key)>, Choice>>();
  auto found = chosen.find(key);
  if (found == chosen.end()) {
    found = chosen.emplace(key, choose(task, problem)).first;
    note_kernel_choice({problem, found->second.candidate.name, found->second.reason});
  }
  const auto& [candidate, reason] = found->second;
  WithSums result = candidate.run(task);
  // The plain pass has told of itself.
  if (thread_context().watcher == nullptr || candidate.name == two_kernels().name) return result;
  const Math math = math_of(task.dtype, task.tf32);
  thread_context().watcher->note({task.geometry.flops(), math,
                                  math != Math::kFp32 && !candidate.name.ends_with(kOnCudaCores),
                                  fmt::format("{}: {}", candidate.name, reason)});
  return result;
}

}  // namespace mezzo
