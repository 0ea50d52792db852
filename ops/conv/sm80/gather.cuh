#pragma once

// What our Tensor Core convolution kernels share. They feed mma straight from global memory: a lane loads a pack of
// neighbouring channels, and the order of the sum is permuted to match, which a sum does not mind.

#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/conv/kernels.h"
#include "mezzo/ops/matmul/mma.cuh"

namespace mezzo {

// A pixel's patch starts at `offset`; a tap lies `offset` further. Bit r stands for row r of the filter, and bit 16 + s
// for column s. A tap is inside the image if the pixel has both of the tap's bits.
struct alignas(8) Reach {
  int offset;
  unsigned bits;

  constexpr bool has(Reach tap) const { return (bits & tap.bits) == tap.bits; }
  __device__ Reach of_lane(int lane) const {
    return {__shfl_sync(kFullWarp, offset, lane), __shfl_sync(kFullWarp, bits, lane)};
  }
};

// N elements as 32-bit words, for mma.
template <int N>
using Words = Pack<uint32_t, N / 2>;

template <int N, class T>
__device__ __forceinline__ Words<N> load_words_if(bool condition, const T* address) {
  Words<N> words{};
  if (condition) words = load_pack<N / 2>(reinterpret_cast<const uint32_t*>(address));
  return words;
}

template <int N, class T>
__device__ __forceinline__ Words<N> load_tap(const T* source, Reach pixel, Reach tap) {
  return load_words_if<N>(pixel.has(tap), source + (pixel.offset + tap.offset));
}

// Finds what each pixel reads: for an output pixel its patch of x, or, transposed, for an input pixel its share of dy.
class Gather {
 public:
  static bool supports(const ConvTask& task) {
    const auto simple = [](const ConvAxis& axis) {
      return axis.filter < 16 && axis.stride <= 2 && axis.dilation == 1 && axis.padding < axis.filter;
    };
    const auto& [batch, rows, columns, in, out, groups] = task.geometry;
    const int64_t largest = batch * (rows.length + 16) * (columns.length + 16) * in + task.geometry.out_pixels() * out;
    return has_mma() && is_half(task.dtype) && groups == 1 && simple(rows) && simple(columns) &&
           largest < int64_t{1} << 31 && out % kPackSize == 0 &&
           (in % kPackSize == 0 || (in == 4 && task.pass != ConvPass::kInputGradient));
  }

  Gather(const ConvGeometry& geometry, bool is_transposed)
      : transposed(is_transposed),
        rows(geometry.rows, transposed),
        columns(geometry.columns, transposed),
        depth(static_cast<int>(transposed ? geometry.out_channels : geometry.in_channels)),
        pixels(static_cast<int>(geometry.batch) * rows.pixels * columns.pixels),
        patch_size(rows.filter * columns.filter * depth),
        by_depth(depth),
        by_filter_width_(columns.filter),
        by_width_(columns.pixels),
        by_height_(rows.pixels) {}

  __device__ Reach pixel(int index) const {
    if (index >= pixels) return {0, 0};
    const Reach across = columns.locate(by_width_.split(index), transposed);
    const Reach down = rows.locate(by_height_.split(index), transposed);
    return {((index * rows.length + down.offset) * columns.length + across.offset) * depth,
            down.bits | across.bits << 16};
  }

  // `index` counts along the patch. Past its end, no pixel has the tap's bits.
  constexpr Reach tap(int index) const {
    if (index >= patch_size) return {0, ~0U};
    const int channel = by_depth.split(index);
    const int s = by_filter_width_.split(index);
    const int r = index;
    const int moved =
        transposed ? -((r >> rows.shift) * columns.length + (s >> columns.shift)) : r * columns.length + s;
    return {moved * depth + channel, 1U << r | 1U << (16 + s)};
  }

  struct Axis {
    Axis(const ConvAxis& axis, bool transposed)
        : pixels(static_cast<int>(transposed ? axis.length : axis.out_length())),
          length(static_cast<int>(transposed ? axis.out_length() : axis.length)),
          filter(static_cast<int>(axis.filter)),
          shift(static_cast<int>(axis.stride) - 1),
          padding(static_cast<int>(axis.padding)) {}

    __device__ Reach locate(int position, bool transposed) const {
      const auto bits = [&](int begin, int end) { return ((1U << min(end, filter)) - 1) & (~0U << max(begin, 0)); };
      if (!transposed) {
        const int first = (position << shift) - padding;
        return {first, bits(-first, length - first)};
      }
      const int padded = position + padding;
      return {padded >> shift, bits(padded - ((length - 1) << shift), padded + 1) & in_step(position)};
    }

    // The taps that the stride lets reach that position of the input.
    constexpr unsigned in_step(int position) const { return shift == 0 ? ~0U : 0x5555U << (position + padding) % 2; }

    int pixels;
    int length;  // of the tensor that is read
    int filter;
    int shift;  // log2 of the stride
    int padding;
  };

  bool transposed;
  Axis rows;
  Axis columns;
  int depth;  // channels of the tensor that is read
  int pixels;
  int patch_size;
  Divisor by_depth;

 private:
  Divisor by_filter_width_;
  Divisor by_width_;
  Divisor by_height_;
};

// Calls work(T{}, Int<P>{}, Int<kTiles>{}): the type, how many channels a lane loads at once, and how many tiles of 8
// channels a warp writes. Narrow tilings come last, and none is wider than needed.
template <class Work>
void for_each_tiling(DType dtype, int depth, int64_t channels, Work work) {
  with_half_type(dtype, [&](auto type) {
    const auto with_pack = [&](auto pack) {
      if (channels > 32) work(type, pack, Int<8>{});
      if (channels > 16) work(type, pack, Int<4>{});
      if (channels <= 64) work(type, pack, Int<2>{});
    };
    depth == 4 ? with_pack(Int<4>{}) : with_pack(Int<kPackSize>{});
  });
}

}  // namespace mezzo
