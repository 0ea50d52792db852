#include "mezzo/framework/runtime/memory/allocation.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/memory/memory_pool.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

MemoryUse update_use(Device device, const std::function<void(MemoryUse&)>& change) {
  static std::mutex mutex;
  static auto& uses = *new std::map<int, MemoryUse>;  // outlives tensors with static lifetime
  const std::scoped_lock lock(mutex);
  MemoryUse& use = uses[device.index()];
  change(use);
  use.peak = std::max(use.peak, use.current);
  return use;
}

void* acquire_host_memory(size_t bytes) {
  void* memory = nullptr;
  return posix_memalign(&memory, 64, bytes) == 0 ? memory : nullptr;
}

double gibibytes(int64_t bytes) { return static_cast<double>(bytes) / (1 << 30); }

}  // namespace

MemoryUse memory_use(Device device) {
  return update_use(device, [](MemoryUse&) {});
}

void reset_peak_memory(Device device) {
  update_use(device, [](MemoryUse& use) { use.peak = 0; });
}

std::shared_ptr<MemoryPool> make_pool(Device device) {
  MemoryPool::Source source{acquire_host_memory, std::free};
  if_cuda(device, [&](auto cuda) {
    source.acquire = [=](size_t bytes) {
      activate(cuda, device.index());
      return acquire_memory(cuda, bytes);
    };
    source.release = [=](void* memory) { release_memory(cuda, memory); };
  });
  return std::make_shared<MemoryPool>(source, std::getenv("MEZZO_EXACT_ALLOCATIONS") != nullptr);
}

std::shared_ptr<MemoryPool>& current_pool(Device device) {
  std::shared_ptr<MemoryPool>& pool =
      thread_context().kept<std::map<int, std::shared_ptr<MemoryPool>>>()[device.index()];
  if (!pool) pool = make_pool(device);
  return pool;
}

uint64_t Allocation::next_serial() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

Allocation::Allocation(Device device, int64_t bytes)
    : device_(device),
      bytes_(bytes),
      serial_(next_serial()),
      pool_(current_pool(device)),
      memory_(pool_->allocate(bytes)) {
  // A graph that is being recorded still needs the blocks that it has freed.
  if (memory_ == nullptr && !capturing()) {
    pool_->release_unused();
    memory_ = pool_->allocate(bytes);
  }
  if (memory_ == nullptr) {
    fail<OutOfMemory>("out of memory on {}: {:.2f} GiB more was needed, with {:.2f} GiB in tensors", device.name(),
                      gibibytes(bytes), gibibytes(memory_use(device).current));
  }
  update_use(device, [&](MemoryUse& use) { use.current += bytes; });
}

Allocation::Allocation(Device device, void* memory, std::shared_ptr<void> owner)
    : shared(true), device_(device), bytes_(0), memory_(memory), owner_(std::move(owner)) {}

Allocation::~Allocation() {
  if constexpr (kWithCuda) {
    // Recording began with an idle stream, and keeps alive what it uses.
    if (owner_ && device_.is_cuda() && !capturing()) wait_quietly(Cuda{}, device_.index());
  }
  if (!pool_) return;
  pool_->free(memory_);
  update_use(device_, [&](MemoryUse& use) { use.current -= bytes_; });
}

void* Allocation::use() {
  for (UseLog* log = thread_context().use_log; log != nullptr; log = log->outer) {
    if (!pool_ || log->except != pool_.get()) log->used.insert(shared_from_this());
  }
  return memory_;
}

}  // namespace mezzo
