#pragma once

#include "mezzo/framework/distributed/world.h"
#include "mezzo/framework/runtime/device/backend.h"

namespace mezzo {

// Replaces FP32 tensors with their means over the ranks, bit-identical on all. Each rank's values are divided before
// they are added, so the sum is finite wherever the mean is.
class Averager {
 public:
  virtual ~Averager() = default;

  // It follows the work queued so far on the current stream, and runs beside what comes next.
  virtual void start(const Tensor& values) = 0;
  // Likewise an all-gather, of parts that may differ in size: every rank gets parts[r] as rank r has it.
  virtual void start_gather(const std::vector<Tensor>& parts) = 0;
  // Later work waits for all that was started.
  virtual void finish() = 0;
  // Throws MachineError if another rank fell silent. What the device computed since then is void.
  virtual void check() const {}
};

std::unique_ptr<Averager> make_averager(Cpu, std::shared_ptr<World> world);
std::unique_ptr<Averager> make_averager(Cuda, std::shared_ptr<World> world);

// Adds 1 to a counter in pinned memory.
void count_beat(Cuda, int64_t* beats);

}  // namespace mezzo
