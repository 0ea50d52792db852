#pragma once

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Where the elements of an index space lie in a tensor. A stride of 0 repeats.
struct Layout {
  bool operator==(const Layout&) const = default;

  Shape strides;
  int64_t offset = 0;
};

// Copies bits, so it serves every type.
void copy_strided(const Shape& sizes, const Tensor& from, const Layout& source, const Tensor& to, const Layout& target);
// The same into a new tensor of that shape.
Tensor gather_strided(const Shape& shape, const Tensor& from, const Layout& source);

// A GPU copies in tiles where that reads along one axis and writes along another, both at least so long.
inline constexpr int64_t kLeastTransposedSide = 16;

// That copy with its axes merged, the innermost first. Strides are in bytes, and it moves `word` bytes at a time.
struct StridedCopy {
  static constexpr int kMaxAxes = 8;

  struct Offsets {
    int64_t from;
    int64_t to;
  };
  constexpr Offsets locate(int64_t index) const {
    Offsets offsets{};
    for (int axis = 0; axis < axes; ++axis) {
      const int64_t rest = index / sizes[axis];
      const int64_t position = index - rest * sizes[axis];
      offsets = {offsets.from + position * strides[axis].from, offsets.to + position * strides[axis].to};
      index = rest;
    }
    return offsets;
  }

  const char* from;
  char* to;
  int64_t word;
  int64_t words;
  int axes;
  int64_t sizes[kMaxAxes];
  Offsets strides[kMaxAxes];
};
// The largest word that a back end takes.
constexpr int64_t widest_word(Cpu) { return int64_t{1} << 14; }
constexpr int64_t widest_word(Cuda) { return 16; }
void copy_words(Cpu, const StridedCopy& copy);
void copy_words(Cuda, const StridedCopy& copy);

}  // namespace mezzo
