#pragma once

#include <memory>

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/scoped.h"

namespace mezzo {

class Allocation;

// This thread's, for a kernel that is about to be queued.
OverflowFlag overflow_flag(Device device);

// A replay writes the stamps of its recording, so each graph starts with this.
void lower_overflow_flag(Cuda, uint64_t* cell);

// Within its scope, overflows go to a cell of its own, and no training step hears of them.
class [[nodiscard]] OverflowScope {
 public:
  explicit OverflowScope(Device device);

  // Returns a function that waits for the device, and says whether the work up to now overflowed.
  std::function<bool()> reader() const;

 private:
  Device device_;
  std::shared_ptr<Allocation> cell_;
  Scoped<std::shared_ptr<Allocation>> scoped_;
};

}  // namespace mezzo
