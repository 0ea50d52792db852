#pragma once

#include <memory>

#include "mezzo/framework/profile/profile.h"
#include "mezzo/framework/runtime/device/backend.h"

namespace mezzo {

struct TracedKernel {
  std::string name;
  std::string signature;  // the same for the same launch, in a graph or not
  double start = 0;
  double end = 0;
  uint32_t stream = 0;
  int64_t tag = -1;  // the innermost one open at its launch; none in a graph
};

// Watches the GPU while it lasts. A process can have one at a time.
class KernelTracer {
 public:
  virtual ~KernelTracer() = default;
  virtual void open_tag(int64_t tag) = 0;
  virtual void close_tag() = 0;
  // All since the last call, by their start. The GPU must be idle.
  virtual std::vector<TracedKernel> take() = 0;
};
std::unique_ptr<KernelTracer> trace_kernels(Cuda);

// A replay's kernels carry no tags. The nth of a signature takes the tag of the nth in a run without the graph, as its
// row; one with no match gets `other_row`. Spans of a branch do not overlap, as a kernel that starts early only waits.
std::vector<KernelSpan> match_replay(const std::vector<TracedKernel>& eager, const std::vector<TracedKernel>& replay,
                                     size_t other_row);

// Each span's part of the clock: time in which several run is split evenly between them.
std::vector<double> shares_of_time(const std::vector<KernelSpan>& spans);

// From the rows and their floors. `gpu` is null for the CPU.
std::vector<Advice> advise(const Profile& profile, const Gpu* gpu);

}  // namespace mezzo
