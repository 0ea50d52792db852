#pragma once

#include <memory>

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/scoped.h"

namespace mezzo {

class Allocation;

// This thread's, for a kernel that is about to be queued.
OverflowFlag overflow_flag(Device device);

// An optimizer's backward pass begins and ends a phase. Each of the latest phases has a cell of its own, so an overflow
// in one says nothing of another.
inline constexpr int kOverflowCells = 64;
constexpr uint64_t phase_of(uint64_t stamp) { return stamp >> 32; }
void begin_phase();

// Ops of one phase, by their stamps. It is empty while `last` is 0.
struct StampRange {
  uint64_t first = 0;
  uint64_t last = 0;
};

// For a kernel that asks whether some ops have overflowed.
struct OverflowQuery {
  MEZZO_PORTABLE bool was_raised() const {
    bool raised = false;
    for (const auto& [first, last] : ranges) {
      const uint64_t cell = last != 0 ? cells[phase_of(first) % kOverflowCells] : 1;
      raised = raised || (cell >= first && cell <= last);
    }
    return raised;
  }

  StampRange ranges[6];
  const uint64_t* cells = nullptr;
};

// This thread's cells.
uint64_t* overflow_cells(Device device);
// A replay writes the stamps of its recording, so each graph starts with this.
void lower_overflow_flags(Cuda, uint64_t* cells);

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
