#pragma once

#include <memory>

#include "mezzo/framework/runtime/backend.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/scoped.h"

namespace mezzo {

class Allocation;

// A kernel that sees an overflow writes the thread's stamp into one cell of device memory. Stamps only rise, so a
// reader asks whether the cell lies within the stamps of the work that it cares about, and nobody has to clear it.
struct OverflowFlag {
  MEZZO_PORTABLE void raise_if(bool overflow) const {
    if (overflow) *cell = stamp;
  }
  // Since `first`, and up to when this flag was taken.
  MEZZO_PORTABLE bool was_raised(uint64_t first) const { return *cell >= first && *cell <= stamp; }

  uint64_t* cell;
  uint64_t stamp;
};

// 0 for a finite value, else NaN: a sum of these tells whether all were finite.
MEZZO_PORTABLE float taint(float value) { return value * 0; }
MEZZO_PORTABLE bool is_finite(float value) { return taint(value) == 0; }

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
