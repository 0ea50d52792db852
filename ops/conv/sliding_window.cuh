// How a thread of the depthwise kernels walks down an image.

#pragma once

#include "mezzo/framework/tensor/elements.cuh"

namespace mezzo {

struct Plane {
  int rows;
  int columns;
};

// N neighbouring columns of V channels, row after row.
template <class T, int N, int V = 1>
class SlidingWindow {
 public:
  using Element = Pack<std::remove_const_t<T>, V>;

  // Rows from `end` on count as outside.
  __device__ __forceinline__ SlidingWindow(T* of_channel, Plane plane, int channels, int image, int row, int end,
                                           int column)
      : next_(of_channel + ((int64_t{image} * plane.rows + row) * plane.columns + column) * channels),
        channels_(channels),
        row_step_(plane.columns * channels),
        row_(row),
        end_(min(end, plane.rows)),
        columns_(((1U << min(plane.columns - column, N)) - 1) & ~0U << max(-column, 0)) {}

  // Begins to load the next row, with zeros outside.
  __device__ __forceinline__ void fetch() {
    present_ = step();
#pragma unroll
    for (int i = 0; i < N; ++i)
      ahead_[i] = (present_ >> i & 1) != 0 ? *reinterpret_cast<const Word<sizeof(Element)>*>(next_ + i * channels_) : 0;
    next_ += row_step_;
  }

  // Takes that row, and fetches the next. Returns a bit for each element that is inside.
  __device__ __forceinline__ unsigned advance(Element (&values)[N]) {
    const unsigned present = present_;
#pragma unroll
    for (int i = 0; i < N; ++i) reinterpret_cast<Word<sizeof(Element)>&>(values[i]) = ahead_[i];
    fetch();
    return present;
  }

  // Stores what is inside, and calls after(i) for each of those.
  template <class After>
  __device__ __forceinline__ void store(const Element (&values)[N], After after) {
    const unsigned present = step();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if ((present >> i & 1) == 0) continue;
      store_pack(next_ + i * channels_, values[i]);
      after(i);
    }
    next_ += row_step_;
  }

 private:
  __device__ __forceinline__ unsigned step() {
    return static_cast<unsigned>(row_++) < static_cast<unsigned>(end_) ? columns_ : 0;
  }

  T* next_;
  int channels_;
  int row_step_;
  int row_;
  int end_;
  unsigned columns_;
  unsigned present_ = 0;
  Word<sizeof(Element)> ahead_[N];  // as words, or the compiler would take each load apart at once
};

}  // namespace mezzo
