#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace mezzo {

// A number that stands for all the host-side settings that a recorded step has built in. A CapturedStep that finds
// another value records itself again.
class Revision : public std::enable_shared_from_this<Revision> {
 public:
  uint64_t value() const { return value_; }
  // A setting of `owner` changes. Changing it back restores the value, so a step outlives eval() and train().
  void change(const void* owner, uint64_t before, uint64_t after);
  // For a change that is never undone.
  void raise();
  // The CapturedStep that is running, if any, depends on this.
  void watch() const;

 private:
  std::atomic<uint64_t> value_ = 0;
};

// Every step of this thread watches it.
Revision& thread_revision();

}  // namespace mezzo
