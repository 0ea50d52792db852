#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace mezzo {

class Device {
 public:
  // The CPU.
  constexpr Device() = default;

  static constexpr Device cpu() { return {}; }
  // Throws InvalidInput, with the reason, if that GPU cannot be used.
  static Device cuda(int index = 0);
  // The first GPU if there is one, else the CPU.
  static Device best();
  // "auto", "cpu", "cuda" or "cuda:N".
  static Device parse(std::string_view text);
  // A card that `mezzo device --gpu all` lists, for plan_step(). The machine need not have it: ops choose their kernels
  // as they would there, but nothing runs, and tensors hold no values.
  static Device planned(std::string_view card);

  constexpr bool is_cuda() const { return index_ >= 0; }
  constexpr bool is_planned() const { return index_ >= kFirstPlanned; }
  // The GPU's number; -1 for the CPU.
  constexpr int index() const { return index_; }
  // "cpu" or "cuda:N".
  std::string name() const;
  // For people: the GPU's model, or the CPU's thread count.
  std::string description() const;

  friend constexpr bool operator==(Device, Device) = default;

  // Not part of the API. The indices from here on stand for known_gpus().
  static constexpr int kFirstPlanned = 1 << 16;

 private:
  int index_ = -1;
};

// Why no GPU can be used; empty if one can.
std::string why_no_gpu();

// Runs the ops that this thread has put off, and waits for all its work on the device.
void synchronize(Device device);

// Bytes in live tensors and workspaces; the allocator's cache is not counted.
struct MemoryUse {
  int64_t current = 0;
  int64_t peak = 0;
};
MemoryUse memory_use(Device device);
void reset_peak_memory(Device device);

}  // namespace mezzo
