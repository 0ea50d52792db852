#include "mezzo/framework/runtime/work.h"

#include "mezzo/framework/runtime/device/backend.h"

namespace mezzo {

WorkScope::WorkScope(Device device, bool own_kernels)
    : device_(device),
      in_kernel_(thread_context().in_kernel, true),
      in_own_kernel_(thread_context().in_own_kernel, own_kernels) {
  if (thread_context().watcher != nullptr) thread_context().watcher->begin();
  if constexpr (kWithCuda) {
    const WorkLabel& label = thread_context().work;
    if (device.is_cuda()) open_range(Cuda{}, layer_and_op(label.layer, label.op) + (label.backward ? " backward" : ""));
  }
}

WorkScope::~WorkScope() {
  if constexpr (kWithCuda) {
    if (device_.is_cuda()) close_range(Cuda{});
  }
  if (thread_context().watcher != nullptr) thread_context().watcher->end();
}

}  // namespace mezzo
