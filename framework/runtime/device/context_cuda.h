#pragma once

#include <cuda_runtime_api.h>

#include <cmath>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>

#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/scoped.h"
#include "mezzo/framework/runtime/work.h"

namespace mezzo {

// Throws MachineError, or OutOfMemory.
void check_cuda(cudaError_t status, const char* action);

template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::integral_constant<decltype(kDestroy), kDestroy>>;

using Event = Owned<cudaEvent_t, cudaEventDestroy>;
// An event that marks the work queued on `stream` so far.
Event record_event(cudaStream_t stream, unsigned flags = cudaEventDisableTiming);

void wait_for(cudaStream_t stream, const Event& event);
// Returns a function that sleeps until that work is done.
std::function<void()> await(cudaStream_t stream);

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
// A lower number is a higher priority.
Stream create_stream(int priority);

// Whatever $MEZZO_CAPABILITY says.
int real_capability(int index);

// What one thread holds on one GPU.
struct CudaContext {
  explicit CudaContext(int device_index);
  ~CudaContext();
  CudaContext(const CudaContext&) = delete;
  CudaContext& operator=(const CudaContext&) = delete;

  int index;
  // Of Device::planned(). Whatever would call the driver or a library must not.
  bool is_planned;
  Gpu gpu;
  int capability;  // 90 for compute capability 9.0
  int sm_count;
  int shared_memory_per_block;
  // The main stream has the higher priority, so that the side branch fills its gaps and does not hold it up.
  Stream own;
  Stream side;
  cudaStream_t main;      // `own`, unless the caller has supplied one
  cudaStream_t stream;    // where work is queued now: `main` or `side`
  uint64_t launches = 0;  // of our own kernels, on `main`
};

// The context of the GPU that this thread last activated.
CudaContext& cuda_context();

struct Grid {
  dim3 blocks;
  dim3 threads = kBlockThreads;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  // of blocks, from compute capability 9.0
};

// From compute capability 9.0 a kernel that `waits` is launched while the one before it still runs (programmatic
// dependent launch), which hides the launch. So it must call await_inputs() before it touches global memory, except to
// read, past L1, what was written before an earlier launch.
void launch_kernel(const void* kernel, const Grid& grid, void** arguments, bool waits);

// On a planned GPU this tells the watcher of a launch, and is true. Take the addresses of its tensors first.
bool plan_launch(PlannedLaunch launch);

void allow_shared_memory(const void* kernel, size_t bytes);
template <class... Params>
void allow_shared_memory(void (*kernel)(Params...), size_t bytes) {
  allow_shared_memory(reinterpret_cast<const void*>(kernel), bytes);
}

// How many blocks an SM holds at once (occupancy).
int blocks_per_sm_of(const void* kernel, int threads, size_t shared_bytes);
template <class... Params>
int blocks_per_sm_of(void (*kernel)(Params...), int threads, size_t shared_bytes) {
  return blocks_per_sm_of(reinterpret_cast<const void*>(kernel), threads, shared_bytes);
}

// Timings vary from run to run, and nothing can be timed while a graph is being recorded.
inline bool may_time_kernels() {
  return !execution().deterministic && !thread_context().capturing && !cuda_context().is_planned;
}

// The GPU time of what `work` queues, without the host's launch cost. It runs `work` several times.
// A time far above `to_beat` is a rough one.
double time_in_microseconds(const std::function<void()>& work, double to_beat = INFINITY);
// Numbers in proportion to the GPU times of several ways to do one thing. Those far above the least are rough.
std::vector<double> relative_times(const std::vector<std::function<void()>>& ways);

// Within its scope work runs at once, even while a graph is being recorded. It must use no tensor from outside.
class [[nodiscard]] BesideRecording {
 public:
  BesideRecording();
  ~BesideRecording();
  BesideRecording(const BesideRecording&) = delete;
  BesideRecording& operator=(const BesideRecording&) = delete;

 private:
  Stream own_;
  Scoped<cudaStream_t> stream_;
  Scoped<bool> capturing_{thread_context().capturing, false};
  Scoped<UseLog*> no_log_;
};

}  // namespace mezzo
