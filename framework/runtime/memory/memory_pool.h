#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <utility>

namespace mezzo {

// A caching allocator: it takes large segments from a source, hands out the best-fitting part, and merges parts that
// come back. A freed block is reused at once, which is safe on a GPU because one pool serves one stream.
class MemoryPool {
 public:
  struct Source {
    std::function<void*(size_t)> acquire;  // null when there is no more
    std::function<void(void*)> release;
  };

  // With `exact`, each block is its own segment of just the size asked for, so that sanitizers see overruns.
  MemoryPool(Source source, bool exact) : source_(std::move(source)), exact_(exact) {}
  ~MemoryPool() { release_unused(); }
  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;

  // Null when the source has no more.
  void* allocate(size_t bytes);
  void free(void* memory);
  // Gives the segments that hold no live block back to the source.
  void release_unused();

 private:
  struct Block {
    size_t bytes;
    std::byte* segment;
    bool small;
    bool free;
  };
  using Blocks = std::map<std::byte*, Block>;

  void mark_free(Blocks::iterator block);
  void mark_taken(Blocks::iterator block);

  Source source_;
  bool exact_;
  std::mutex mutex_;
  Blocks blocks_;
  // Small blocks have segments of their own, or one that lives long would pin a large segment.
  std::array<std::set<std::pair<size_t, std::byte*>>, 2> free_by_size_;
};

}  // namespace mezzo
