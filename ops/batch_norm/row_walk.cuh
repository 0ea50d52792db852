#pragma once

#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/elementwise/fetched.cuh"

namespace mezzo {

// Deals a tensor's rows out to threads so that each thread keeps to one pack of channels. threadIdx.x and a part of
// blockIdx.x pick the pack. A block takes kRowsInFlight * blockDim.y rows at a time, which is a row tile.
class RowWalk {
 public:
  static constexpr int kRowsInFlight = 4;

  // A pass that starts where the last one ended finds those rows still in L2.
  enum class Order : uint8_t { kAscending, kDescending };

  // With `blocks_per_sm`, blocks take row tile after row tile; otherwise each takes one.
  RowWalk(const Tensor& x, int pack_size, Order order, int blocks_per_sm = 0)
      : channels(x.size(-1)),
        rows_(x.numel() / channels),
        pack_size_(pack_size),
        descending_(order == Order::kDescending) {
    // Tiles are about equally wide, so that few threads idle, and end on whole sectors of memory.
    const int64_t packs = channels / pack_size;
    const int64_t tiles = packs % 16 == 0 ? packs / 16 : ceil_div(packs, kWarpSize);
    lanes_ = static_cast<unsigned>(tiles == 1 ? packs : round_up(ceil_div(packs, tiles), 2));
    tiles_ = static_cast<unsigned>(ceil_div(packs, lanes_));
    row_tiles_ = ceil_div(rows_, kRowsInFlight * (kBlockThreads / lanes_));
    const int64_t blocks = blocks_per_sm > 0 ? blocks_per_sm * cuda_context().sm_count : 1 << 30;
    parts = static_cast<int>(std::clamp<int64_t>(blocks / tiles_, 1, row_tiles_));
  }

  Grid grid() const { return {parts * tiles_, dim3(lanes_, kBlockThreads / lanes_)}; }

  __device__ int part() const { return static_cast<int>(blockIdx.x / tiles_); }
  __device__ int64_t channel() const { return int64_t{blockIdx.x % tiles_ * lanes_ + threadIdx.x} * pack_size_; }

  // For each row tile, calls load(slot, place) for all of this thread's packs, and then use(slot, place).
  template <class Slot, class Load, class Use>
  __device__ __forceinline__ void each(Load load, Use use) const {
    for (int64_t row_tile = part(); row_tile < row_tiles_; row_tile += parts) {
      Slot slots[kRowsInFlight];
      in_row_tile(row_tile, slots, load);
      in_row_tile(row_tile, slots, use);
    }
  }

  // Calls work(slot, place) for this thread's packs of one row tile.
  template <class Slot, class Work>
  __device__ __forceinline__ void in_row_tile(int64_t row_tile, Slot (&slots)[kRowsInFlight], Work work) const {
    const int64_t row = (descending_ ? row_tiles_ - 1 - row_tile : row_tile) * kRowsInFlight * blockDim.y + threadIdx.y;
    const int64_t offset = row * channels + channel();
#pragma unroll
    for (int k = 0; k < kRowsInFlight; ++k) {
      if (row + k * blockDim.y < rows_)
        work(slots[k], PackPlace{offset + k * blockDim.y * channels, static_cast<int>(row + k * blockDim.y)});
    }
  }

  int64_t channels;
  int parts;  // how many blocks share each channel

 private:
  int64_t rows_;
  int64_t row_tiles_;
  int pack_size_;
  unsigned lanes_;
  unsigned tiles_;
  bool descending_;
};

}  // namespace mezzo
