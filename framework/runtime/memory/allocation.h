#pragma once

#include <cstdint>
#include <memory>
#include <unordered_set>

#include "mezzo/framework/runtime/device/device.h"
#include "mezzo/framework/runtime/util/scoped.h"

namespace mezzo {

class MemoryPool;

// A block of a device's memory, which returns to its pool with the last owner.
class Allocation : public std::enable_shared_from_this<Allocation> {
 public:
  // Throws OutOfMemory.
  Allocation(Device device, int64_t bytes);
  // Memory that is somebody else's. `owner` is let go once no queued work can use it.
  Allocation(Device device, void* memory, std::shared_ptr<void> owner);
  ~Allocation();
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  // The address, for work about to be queued. Every open UseLog notes it.
  void* use();
  // Rises with each allocation; 0 for somebody else's memory.
  uint64_t serial() const { return serial_; }
  static uint64_t next_serial();

  // Code outside Mezzo may change it at any time, so no op may put off reading it.
  bool shared = false;

 private:
  Device device_;
  int64_t bytes_;
  uint64_t serial_ = 0;
  std::shared_ptr<MemoryPool> pool_;
  void* memory_;
  std::shared_ptr<void> owner_;
};

// A library's scratch memory, for the work that is queued while it lasts.
class Workspace {
 public:
  Workspace(Device device, int64_t bytes) : allocation_(std::make_shared<Allocation>(device, bytes)) {}
  void* data() const { return allocation_->use(); }

 private:
  std::shared_ptr<Allocation> allocation_;
};

// Keeps memory alive for work that runs out of the main stream's order: a graph, or the side branch.
struct UseLog {
  std::unordered_set<std::shared_ptr<Allocation>> used;
  const MemoryPool* except = nullptr;
  UseLog* outer = nullptr;
};

std::shared_ptr<MemoryPool> make_pool(Device device);
// The pool that this thread allocates from.
std::shared_ptr<MemoryPool>& current_pool(Device device);

}  // namespace mezzo
