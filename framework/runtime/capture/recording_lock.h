#pragma once

#include <mutex>

namespace mezzo {

// Freeing GPU memory, and starting or ending one of NVIDIA's libraries, can wait for the whole GPU. That breaks a graph
// which another thread is recording, so both hold this.
inline std::unique_lock<std::recursive_mutex> recording_lock() {
  static std::recursive_mutex& mutex = *new std::recursive_mutex;  // outlives tensors with static lifetime
  return std::unique_lock(mutex);
}

}  // namespace mezzo
