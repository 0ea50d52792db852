#pragma once

#include <functional>

#include "mezzo/framework/runtime/backend.h"

namespace mezzo {

// Queues `work` after all that is queued so far, but lets later work run beside it. What it writes may be read only
// after join_side_branch().
inline void run_on_side_branch(Device device, const std::function<void()>& work) {
  if (!if_cuda(device, [&](auto cuda) { fork_side_branch(cuda, work); })) work();
}

inline void join_side_branch(Device device) {
  if_cuda(device, [](auto cuda) { join_side_branch(cuda); });
}

}  // namespace mezzo
