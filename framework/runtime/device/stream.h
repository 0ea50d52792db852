#pragma once

#include <functional>

#include "mezzo/framework/runtime/device/device.h"

// cudaStream_t is a pointer to this, so no CUDA header is needed here.
struct CUstream_st;

namespace mezzo {

// Within its scope, this thread queues its work for the GPU on the caller's stream, which may be the default one.
// Work before and after the scope stays in order with it. For the CPU it does nothing.
class [[nodiscard]] StreamScope {
 public:
  StreamScope(Device device, CUstream_st* stream);
  ~StreamScope() noexcept(false);
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;

 private:
  Device device_;
  CUstream_st* previous_ = nullptr;
};

// For an op of your own: calls `launch` with the stream that its kernels must go on, and the GPU made current.
// For the CPU the stream is null.
void run_kernels(Device device, const std::function<void(CUstream_st*)>& launch);

}  // namespace mezzo
