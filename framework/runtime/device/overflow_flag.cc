#include "mezzo/framework/runtime/device/overflow_flag.h"

#include <map>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/memory/allocation.h"
#include "mezzo/framework/runtime/pending_work.h"

namespace mezzo {
namespace {

struct Cells : std::map<int, std::shared_ptr<Allocation>> {};

std::shared_ptr<Allocation>& cell_of(Device device) { return thread_context().kept<Cells>()[device.index()]; }

std::shared_ptr<Allocation> new_cell(Device device) {
  auto cell = std::make_shared<Allocation>(device, sizeof(uint64_t));
  auto* memory = static_cast<uint64_t*>(cell->use());
  if (!if_cuda(device, [&](auto cuda) { lower_overflow_flag(cuda, memory); })) *memory = 0;
  return cell;
}

}  // namespace

OverflowFlag overflow_flag(Device device) {
  std::shared_ptr<Allocation>& cell = cell_of(device);
  if (!cell) cell = new_cell(device);
  return {static_cast<uint64_t*>(cell->use()), thread_context().stamp};
}

OverflowScope::OverflowScope(Device device)
    : device_(device), cell_(new_cell(device)), scoped_(cell_of(device), cell_) {}

std::function<bool()> OverflowScope::reader() const {
  return [device = device_, cell = cell_] {
    forbid_in_capture("reading the overflow flag");
    finish_pending_work();
    uint64_t stamp = 0;
    if (!if_cuda(device, [&](auto cuda) { queue_copy(cuda, &stamp, cell->use(), sizeof stamp); }))
      stamp = *static_cast<uint64_t*>(cell->use());
    wait_for_queue(device);
    return stamp != 0;
  };
}

}  // namespace mezzo
