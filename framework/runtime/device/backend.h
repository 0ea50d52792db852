#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "mezzo/framework/runtime/device/stream.h"
#include "mezzo/framework/runtime/work.h"

namespace mezzo {

// Every kernel has two overloads, told apart by these tags. The Cuda one is defined only in a CUDA build.
struct Cpu {};
struct Cuda {};

inline constexpr bool kWithCuda = MEZZO_WITH_CUDA;

// Makes the GPU current on this thread.
void activate(Cuda, int index);

// Calls `work` with the device's tag.
template <class Work>
decltype(auto) dispatch(Device device, Work&& work) {
  const WorkScope scope(device);
  if constexpr (kWithCuda) {
    if (device.is_cuda()) {
      activate(Cuda{}, device.index());
      return work(Cuda{});
    }
  }
  return work(Cpu{});
}

// Calls `work` with the Cuda tag if the device is a GPU, and says whether it did.
template <class Work>
bool if_cuda(Device device, Work&& work) {
  if constexpr (kWithCuda) {
    if (device.is_cuda()) {
      activate(Cuda{}, device.index());
      work(Cuda{});
      return true;
    }
  }
  return false;
}

// As synchronize(), but pending work stays pending.
void wait_for_queue(Device device);

// Why GPU `index` cannot be used; empty if it can.
std::string gpu_obstacle(Cuda, int index);
std::vector<int> compiled_capabilities(Cuda);
const Gpu& active_gpu(Cuda);
void wait_until_idle(Cuda);
// For destructors: it never throws, and does nothing once the thread's streams are gone.
void wait_quietly(Cuda, int index) noexcept;
bool is_own_memory(Cuda, const void* memory);
CUstream_st* current_stream(Cuda);
// How many of our own kernels this thread has queued on the main stream.
uint64_t launches_so_far(Cuda);
// Work goes to `stream` from now on, after all that is queued. Returns the stream that it went to.
CUstream_st* switch_stream(Cuda, CUstream_st* stream);
void open_range(Cuda, const std::string& name);
void close_range(Cuda);
// Null when the GPU is full.
void* acquire_memory(Cuda, size_t bytes);
void release_memory(Cuda, void* memory) noexcept;
// Copies between any two of host and GPU memory, in order with the queued work.
void queue_copy(Cuda, void* to, const void* from, size_t bytes);
// Host memory that the GPU can copy from while the host goes on.
std::shared_ptr<void> pinned_memory(Cuda, size_t bytes);
// Returns a function that sleeps until the work queued so far is done.
std::function<void()> mark_queue(Cuda);
// Records what `work` queues, without running it, and returns a function that launches it.
std::function<void()> record_graph(Cuda, const std::function<void()>& work);
void fork_side_branch(Cuda, const std::function<void()>& work);
void join_side_branch(Cuda);
void record_side_by_side(Cuda, const std::vector<std::function<void()>>& jobs);

}  // namespace mezzo
