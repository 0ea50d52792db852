#include "mezzo/framework/runtime/memory/memory_pool.h"

#include <algorithm>
#include <iterator>
#include <vector>

#include "mezzo/framework/runtime/portable.h"

namespace mezzo {
namespace {

constexpr int64_t kAlignment = 256;
constexpr size_t kLargestSmallBlock = size_t{1} << 20;
constexpr int64_t kSmallSegment = int64_t{2} << 20;
constexpr int64_t kLargeSegment = int64_t{32} << 20;

size_t segment_bytes(size_t bytes) {
  if (bytes <= kLargestSmallBlock) return kSmallSegment;
  return std::max(kLargeSegment, round_up(static_cast<int64_t>(bytes), kSmallSegment));
}

}  // namespace

void MemoryPool::mark_free(Blocks::iterator block) {
  block->second.free = true;
  free_by_size_[block->second.small].emplace(block->second.bytes, block->first);
}

void MemoryPool::mark_taken(Blocks::iterator block) {
  block->second.free = false;
  free_by_size_[block->second.small].erase({block->second.bytes, block->first});
}

void* MemoryPool::allocate(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  if (!exact_) bytes = round_up(static_cast<int64_t>(bytes), kAlignment);
  const bool small = bytes <= kLargestSmallBlock;
  const std::scoped_lock lock(mutex_);

  Blocks::iterator block;
  const auto fit = free_by_size_[small].lower_bound({bytes, nullptr});
  if (fit != free_by_size_[small].end() && (!exact_ || fit->first == bytes)) {
    block = blocks_.find(fit->second);
    mark_taken(block);
  } else {
    const size_t size = exact_ ? bytes : segment_bytes(bytes);
    auto* segment = static_cast<std::byte*>(source_.acquire(size));
    if (segment == nullptr) return nullptr;
    block = blocks_.emplace(segment, Block{size, segment, small, false}).first;
  }

  if (const size_t rest = block->second.bytes - bytes; rest > 0) {
    block->second.bytes = bytes;
    mark_free(blocks_.emplace(block->first + bytes, Block{rest, block->second.segment, small, true}).first);
  }
  return block->first;
}

void MemoryPool::free(void* memory) {
  const std::scoped_lock lock(mutex_);
  auto block = blocks_.find(static_cast<std::byte*>(memory));
  const auto joins = [&](Blocks::iterator other) {
    return other != blocks_.end() && other->second.free && other->second.segment == block->second.segment;
  };
  if (const auto next = std::next(block); joins(next)) {
    mark_taken(next);
    block->second.bytes += next->second.bytes;
    blocks_.erase(next);
  }
  if (block != blocks_.begin() && joins(std::prev(block))) {
    const auto previous = std::prev(block);
    mark_taken(previous);
    previous->second.bytes += block->second.bytes;
    blocks_.erase(block);
    block = previous;
  }
  mark_free(block);
}

void MemoryPool::release_unused() {
  std::vector<void*> unused;
  std::unique_lock lock(mutex_);
  for (auto block = blocks_.begin(); block != blocks_.end();) {
    const auto next = std::next(block);
    const bool whole_segment =
        block->first == block->second.segment && (next == blocks_.end() || next->second.segment != block->first);
    if (block->second.free && whole_segment) {
      mark_taken(block);
      unused.push_back(block->first);
      blocks_.erase(block);
    }
    block = next;
  }
  lock.unlock();  // releasing may wait for another thread, which may be freeing a block
  for (void* segment : unused) source_.release(segment);
}

}  // namespace mezzo
