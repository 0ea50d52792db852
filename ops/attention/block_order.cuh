#pragma once

#include <algorithm>

#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

// Which tile of which head each block takes. The blocks of a section of heads go rank by rank. With the longest tiles
// first (LPT scheduling), no long one starts near the end, and a section's blocks still find each other's tensors in
// L2.
class BlockOrder {
 public:
  BlockOrder() = default;
  BlockOrder(int64_t samples, int64_t heads, int64_t ranks, int64_t heads_in_section = 1)
      : all_heads_(static_cast<int>(samples * heads)),
        ranks_(static_cast<int>(ranks)),
        section_(static_cast<int>(std::min(heads_in_section, samples * heads))),
        by_heads_(heads),
        by_section_(section_ * ranks),
        by_size_{Divisor(section_), Divisor((all_heads_ - 1) % section_ + 1)} {}

  constexpr unsigned blocks() const { return all_heads_ * ranks_; }

  struct Turn {
    int sample;
    int head;
    int rank;
  };
  // Counted from the end, so that the last section is whole.
  __device__ __forceinline__ Turn turn_of(unsigned block) const {
    int section = static_cast<int>(blocks() - 1 - block);
    int shorter = by_section_.split(section);
    const int left = all_heads_ - section * section_;
    int sample = left - 1 - by_size_[left < section_ ? 1 : 0].split(shorter);
    const int head = by_heads_.split(sample);
    return {sample, head, ranks_ - 1 - shorter};
  }

 private:
  int all_heads_ = 0;
  int ranks_ = 0;
  int section_ = 0;
  Divisor by_heads_;
  Divisor by_section_;
  Divisor by_size_[2];  // of a whole section, and of the first
};

}  // namespace mezzo
