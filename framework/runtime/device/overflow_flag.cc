#include "mezzo/framework/runtime/device/overflow_flag.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/memory/allocation.h"
#include "mezzo/framework/runtime/pending_work.h"

namespace mezzo {
namespace {

struct Cells : std::map<int, std::shared_ptr<Allocation>> {};

std::shared_ptr<Allocation>& cell_of(Device device) { return thread_context().kept<Cells>()[device.index()]; }

std::shared_ptr<Allocation> new_cell(Device device) {
  auto cell = std::make_shared<Allocation>(device, kOverflowCells * sizeof(uint64_t));
  auto* memory = static_cast<uint64_t*>(cell->use());
  if (!if_cuda(device, [&](auto cuda) { lower_overflow_flags(cuda, memory); })) std::fill_n(memory, kOverflowCells, 0);
  return cell;
}

}  // namespace

uint64_t* overflow_cells(Device device) {
  std::shared_ptr<Allocation>& cell = cell_of(device);
  if (!cell) cell = new_cell(device);
  return static_cast<uint64_t*>(cell->use());
}

OverflowFlag overflow_flag(Device device) {
  const uint64_t stamp = thread_context().stamp;
  return {overflow_cells(device) + phase_of(stamp) % kOverflowCells, stamp};
}

void begin_phase() { thread_context().stamp = (phase_of(thread_context().stamp) + 1) << 32; }

OverflowScope::OverflowScope(Device device)
    : device_(device), cell_(new_cell(device)), scoped_(cell_of(device), cell_) {}

std::function<bool()> OverflowScope::reader() const {
  return [device = device_, cell = cell_] {
    forbid_in_capture("reading the overflow flag");
    finish_pending_work();
    std::array<uint64_t, kOverflowCells> stamps{};
    if (!if_cuda(device, [&](auto cuda) { queue_copy(cuda, stamps.data(), cell->use(), sizeof stamps); }))
      std::memcpy(stamps.data(), cell->use(), sizeof stamps);
    wait_for_queue(device);
    return std::ranges::max(stamps) != 0;
  };
}

}  // namespace mezzo
