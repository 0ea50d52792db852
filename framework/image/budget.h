#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>

namespace mezzo {

// Memory that threads share.
class Budget {
 public:
  explicit Budget(int64_t bytes) : total_(bytes), left_(bytes) {}

  // Waits until that much is free, or all where it is more, and holds it as long as the result lasts.
  [[nodiscard]] std::shared_ptr<void> take(int64_t bytes) {
    bytes = std::min(bytes, total_);
    std::unique_lock lock(mutex_);
    freed_.wait(lock, [&] { return left_ >= bytes; });
    left_ -= bytes;
    lock.unlock();
    return {this, [this, bytes](void*) {
              const std::scoped_lock again(mutex_);
              left_ += bytes;
              freed_.notify_all();
            }};
  }

 private:
  int64_t total_;
  int64_t left_;
  std::mutex mutex_;
  std::condition_variable freed_;
};

}  // namespace mezzo
