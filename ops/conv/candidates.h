#pragma once

#include <functional>
#include <optional>
#include <string>

#include "mezzo/ops/conv/kernels.h"

namespace mezzo {

// Ends the name of a candidate that leaves Tensor Cores unused.
inline constexpr std::string_view kOnCudaCores = ", on CUDA cores";

// One way to run a kind of ConvTask on a GPU.
struct ConvCandidate {
  std::string name;  // unique among the task's candidates
  std::function<WithSums(const ConvTask&)> run;
  // For one that is slow to build: what restore_cudnn() needs.
  std::function<std::string()> save;
};
using ConvCandidates = std::vector<ConvCandidate>;

// Each list is empty if its kernels cannot run the task, and otherwise starts with the best guess.
ConvCandidates warpgroup_candidates(Cuda, const ConvTask& task);
ConvCandidates streaming_candidates(Cuda, const ConvTask& task);
ConvCandidates halo_tile_candidates(Cuda, const ConvTask& task);
ConvCandidates gather_candidates(Cuda, const ConvTask& task);
ConvCandidates weight_gradient_candidates(Cuda, const ConvTask& task);
ConvCandidates halo_tile_wgrad_candidates(Cuda, const ConvTask& task);
ConvCandidates row_tile_wgrad_candidates(Cuda, const ConvTask& task);
ConvCandidates stem_gradient_candidates(Cuda, const ConvTask& task);
ConvCandidates depthwise_candidates(Cuda, const ConvTask& task);
ConvCandidates patch_candidates(Cuda, const ConvTask& task);
ConvCandidates cudnn_candidates(Cuda, const ConvTask& task, size_t limit, bool may_compile = true);

// Whether a kernel that is launched now may read the weight, and the backward epilogue's coefficients, before
// await_inputs().
inline bool has_settled_weight(Cuda cuda, const ConvTask& task) {
  return launches_so_far(cuda) > task.weight_dates_from;
}
// Likewise for x and dy.
inline bool has_settled_operands(Cuda cuda, const ConvTask& task) {
  return launches_so_far(cuda) > task.operands_date_from;
}

// All of ours.
template <class Backend>
ConvCandidates own_candidates(Backend cuda, const ConvTask& task) {
  if (task.must_stream()) return streaming_candidates(cuda, task);
  if (task.geometry.groups > 1) return depthwise_candidates(cuda, task);
  const auto lists = task.pass == ConvPass::kWeightGradient
                         ? std::vector{stem_gradient_candidates(cuda, task), row_tile_wgrad_candidates(cuda, task),
                                       halo_tile_wgrad_candidates(cuda, task), weight_gradient_candidates(cuda, task)}
                         : std::vector{warpgroup_candidates(cuda, task), halo_tile_candidates(cuda, task),
                                       gather_candidates(cuda, task), streaming_candidates(cuda, task)};
  ConvCandidates candidates;
  for (const ConvCandidates& list : lists) candidates.insert(candidates.end(), list.begin(), list.end());
  return candidates;
}

std::optional<ConvCandidate> restore_cudnn(const ConvTask& task, const std::string& name, const std::string& saved);
size_t cudnn_version();

}  // namespace mezzo
