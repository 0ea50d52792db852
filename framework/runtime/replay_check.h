#pragma once

#include <bit>
#include <set>
#include <string_view>
#include <type_traits>
#include <vector>

#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

// On the CPU a replay is a plain call. This holds each one against the call that a GPU would have recorded, and throws
// InvalidInput at the first difference, so that a step which would replay wrongly fails with no GPU too.
class ReplayCheck {
 public:
  enum class Kind : uint8_t { kOp, kHostValue, kTensor };

  // The first run is the recording.
  void begin();
  void end();
  void note(Kind kind, uint64_t hash);
  // Memory that is older than the run must be the same in every run. `serial` is 0 for the host's own.
  void touch(uint64_t serial, const void* address);

 private:
  std::vector<std::pair<Kind, uint64_t>> recorded_;
  bool has_recorded_ = false;
  size_t position_ = 0;
  uint64_t first_serial_ = 0;
  std::set<const void*> touched_;
};

// That of the step that is running on this thread; null unless it is a replay on the CPU.
ReplayCheck* replay_check();

template <class Value>
uint64_t fold_hash(uint64_t hash, const Value& value) {
  if constexpr (std::is_floating_point_v<Value>) {
    return random_bits(hash, std::bit_cast<uint64_t>(static_cast<double>(value)));
  } else if constexpr (std::is_scalar_v<Value>) {
    return random_bits(hash, static_cast<uint64_t>(value));
  } else {
    for (const auto& part : value) hash = fold_hash(hash, part);
    return random_bits(hash, value.size());
  }
}

// For numbers, and lists of them, that an op hands to its kernels. A replay keeps those of the recording.
template <class... Values>
void note_host_values(const Values&... values) {
  ReplayCheck* check = replay_check();
  if (check == nullptr) return;
  uint64_t hash = 0;
  ((hash = fold_hash(hash, values)), ...);
  check->note(ReplayCheck::Kind::kHostValue, hash);
}

}  // namespace mezzo
