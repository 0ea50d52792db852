#pragma once

#include <functional>
#include <vector>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/device/backend.h"

namespace mezzo {

// Queues `work` after all that is queued so far, but lets later work run beside it. What it writes may be read only
// after join_side_branch().
inline void run_on_side_branch(Device device, const std::function<void()>& work) {
  if (!if_cuda(device, [&](auto cuda) { fork_side_branch(cuda, work); })) work();
}

inline void join_side_branch(Device device) {
  if_cuda(device, [](auto cuda) { join_side_branch(cuda); });
}

// For chains of small kernels, of which none reads what another writes. A graph runs several of them at once; outside
// one, the host could not queue them fast enough for that.
inline void run_side_by_side(Device device, const std::vector<std::function<void()>>& jobs) {
  if (capturing() && if_cuda(device, [&](auto cuda) { record_side_by_side(cuda, jobs); })) return;
  for (const auto& job : jobs) job();
}

}  // namespace mezzo
