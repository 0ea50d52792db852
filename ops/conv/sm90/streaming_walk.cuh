// How the streaming kernel walks a convolution. One warp streams patches and filters through a ring in shared memory,
// and two groups take tiles of 128 pixels by 128 channels in turn. A block keeps to its channels, so filters that fit
// the ring are loaded once.

#pragma once

#include "mezzo/ops/batch_norm/norm_packs.cuh"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/matmul/sm90/tma.cuh"

namespace mezzo::streaming {

inline constexpr int kSide = 2 * kTileSide;
inline constexpr int kMaxStages = 5;
inline constexpr int kStageBytes = 4 * kTileBytes;
// A warp passes its 32 rows of a tile through shared memory, to hold them as packs.
inline constexpr int kWarpBytes = 32 * kSide * 2;
inline constexpr int kWarpsAt = kMaxStages * kStageBytes;
inline constexpr int kTableAt = kWarpsAt + 8 * kWarpBytes;
inline constexpr int kBarriersAt = kTableAt + kInverseDeviation * kSide * sizeof(float);
inline constexpr int kSharedBytes = kSwizzleBytes + kBarriersAt + 2 * kMaxStages * 8;

// Where a tap lies in the patch, and in the weight.
struct Tap {
  uint8_t across;
  uint8_t down;
  uint16_t index;
};
inline constexpr int kMaxTaps = 49;

// A dgrad at stride 2 is four convolutions, one for each corner of a square of 2x2 pixels, and each has
// some of the taps. Its rows stand for those squares. Any other pass has one corner, and a row for each pixel that it
// writes.
struct Walk {
  CUtensorMap source;
  CUtensorMap more;
  CUtensorMap filters;
  int rows;
  int channels;  // that are written
  int width;
  int height;
  Divisor by_width;
  Divisor by_height;
  bool gathers;  // patches, and not plain rows
  int stride;
  int padding;
  int corners;
  int first_taps[5];
  Tap taps[kMaxTaps];
  int chunks;  // of 64 channels that are read
  int own_chunks;
  int stages;
  bool keeps_filters;
  int across;
  int parts;
};

// One tap of 128 patches at a time, with zeros for the padding.
inline CUtensorMap patches_of(const Tensor& image, const Walk& walk) {
  if (cuda_context().is_planned) return tiles_of(image.data(), {}, {});
  static const auto encode = driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  const Shape& shape = image.shape();
  const std::vector<cuuint64_t> sizes(shape.rbegin(), shape.rend());
  const cuuint64_t bytes[] = {2 * sizes[0], 2 * sizes[0] * sizes[1], 2 * sizes[0] * sizes[1] * sizes[2]};
  const auto beyond = [&](int count, int64_t length) {
    return (count - 1) * walk.stride - walk.padding - static_cast<int>(length - 1);
  };
  const int lower[] = {-walk.padding, -walk.padding};
  const int upper[] = {beyond(walk.width, shape[2]), beyond(walk.height, shape[1])};
  const auto stride = static_cast<cuuint32_t>(walk.stride);
  const cuuint32_t steps[] = {1, stride, stride, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, image.data(), sizes.data(), bytes, lower, upper, kTileSide, kSide,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require<MachineError>(status == CUDA_SUCCESS, "the driver cannot take patches of shape {}", shape);
  return map;
}

inline CUtensorMap rows_of(const Tensor& tensor, int64_t width, unsigned tile_rows) {
  return tiles_of(tensor.data(), {width, tensor.numel() / width}, {1, width}, tile_rows);
}

// A dgrad is a convolution of dy with the filters turned round.
inline void list_taps(const ConvAxis& axis, bool transposed, Walk& walk) {
  const int64_t period = transposed ? axis.stride : 1;
  walk.corners = static_cast<int>(period * period);
  walk.stride = static_cast<int>(axis.stride / period);
  walk.padding = static_cast<int>(transposed ? (axis.reach() - 1 - axis.padding) / period : axis.padding);
  // In the source's pixels, from the patch's start; negative if that side of the square never meets the tap.
  const auto place_of = [&](int64_t tap, int side) {
    if (!transposed) return tap * axis.dilation;
    const int64_t distance = side + axis.padding - tap * axis.dilation;
    return distance % period == 0 ? distance / period + walk.padding : -1;
  };
  for (int corner = 0, count = 0; corner < walk.corners; walk.first_taps[++corner] = count) {
    for (uint16_t index = 0; index < axis.filter * axis.filter; ++index) {
      const int64_t across = place_of(index % axis.filter, corner % 2);
      const int64_t down = place_of(index / axis.filter, corner / 2);
      if (across >= 0 && down >= 0)
        walk.taps[count++] = {static_cast<uint8_t>(across), static_cast<uint8_t>(down), index};
    }
  }
}

inline Walk walk_for(const ConvTask& task) {
  const bool transposed = task.pass == ConvPass::kInputGradient;
  const Tensor& source = transposed ? task.dy : task.x;
  const Shape written = transposed ? task.geometry.x_shape() : task.geometry.y_shape();
  const int64_t period = transposed ? task.geometry.rows.stride : 1;
  Walk walk{.filters = rows_of(task.weight, task.geometry.patch_size(), transposed ? kTileSide : kSide),
            .rows = static_cast<int>(written[0] * written[1] * written[2] / (period * period)),
            .channels = static_cast<int>(written[3]),
            .width = static_cast<int>(written[2] / period),
            .height = static_cast<int>(written[1] / period),
            .by_width = Divisor(written[2] / period),
            .by_height = Divisor(written[1] / period),
            .gathers = !task.geometry.is_pointwise(1)};
  list_taps(task.geometry.rows, transposed, walk);
  walk.source = walk.gathers ? patches_of(source, walk) : rows_of(source, source.size(-1), kSide);
  walk.chunks = walk.own_chunks = static_cast<int>(ceil_div(source.size(-1), kTileSide));
  if (task.more_dy.defined()) {
    walk.more = rows_of(task.more_dy, walk.channels, kSide);
    walk.chunks += walk.channels / kTileSide;
  }
  const int steps = walk.first_taps[walk.corners] * walk.chunks;
  walk.keeps_filters = steps <= kMaxStages;
  walk.stages = walk.keeps_filters ? kMaxStages / steps * steps : kMaxStages;
  walk.across = static_cast<int>(ceil_div(walk.channels, kSide));
  walk.parts =
      static_cast<int>(std::clamp<int64_t>(cuda_context().sm_count / walk.across, 1, ceil_div(walk.rows, kSide)));
  return walk;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// This block's tiles and its shared memory.
struct Share {
  __device__ Share(const Walk& walk, bool descends)
      : start(start_of_tiles()), first_channel(blockIdx.x % walk.across * kSide), part(blockIdx.x / walk.across) {
    const int down = (walk.rows + kSide - 1) / kSide;
    tiles = (down - part + walk.parts - 1) / walk.parts * walk.corners;
    first_top = (descends ? down - 1 - part : part) * kSide;
    pitch = (descends ? -walk.parts : walk.parts) * kSide;
    shift = walk.corners / 2;
  }

  __device__ int round_of(int tile) const { return tile >> shift; }
  __device__ int corner_of(int tile) const { return tile - (round_of(tile) << shift); }
  __device__ int top_of(int tile) const { return first_top + round_of(tile) * pitch; }
  __device__ uint32_t stage(int index) const { return start + index * kStageBytes; }
  __device__ Barrier filled(int index) const { return {start + kBarriersAt + index * 8}; }
  __device__ Barrier emptied(int index) const { return filled(kMaxStages + index); }
  __device__ float* floats_at(int offset) const {
    return static_cast<float*>(__cvta_shared_to_generic(start + offset));
  }

  uint32_t start;
  int first_channel;
  int part;
  int tiles;
  int first_top;
  int pitch;
  int shift;
};

// For a whole warp, which keeps the loops in uniform registers.
template <bool kTransposed>
__device__ void load_tiles(const Walk& walk, const Share& share) {
  bool has_filters = false;
  for (int tile = 0, index = 0, parity = 1; tile < share.tiles; ++tile) {
    const int top = share.top_of(tile);
    const int corner = share.corner_of(tile);
    int image = top;
    const int left = walk.by_width.split(image) * walk.stride - walk.padding;
    const int upper = walk.by_height.split(image) * walk.stride - walk.padding;
#pragma unroll 1
    for (int i = walk.first_taps[corner]; i < walk.first_taps[corner + 1]; ++i) {
      const Tap tap = walk.taps[i];
#pragma unroll 1
      for (int chunk = 0; chunk < walk.chunks; ++chunk) {
        share.emptied(index).await(parity);
        const Barrier filled = share.filled(index);
        const uint32_t stage = share.stage(index);
        if (is_elected()) {
          filled.arrive_and_announce(has_filters ? kStageBytes / 2 : kStageBytes);
          if (walk.gathers) {
            asm volatile(
                "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
                "[%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(stage),
                "l"(&walk.source), "r"(chunk * kTileSide), "r"(left), "r"(upper), "r"(image), "r"(filled.address),
                "h"(uint16_t{tap.across}), "h"(uint16_t{tap.down})
                : "memory");
          } else if (chunk < walk.own_chunks) {
            copy_tile(stage, walk.source, top, chunk * kTileSide, filled);
          } else {
            copy_tile(stage, walk.more, top, (chunk - walk.own_chunks) * kTileSide, filled);
          }
          // Forward, one copy takes the filters of all 128 channels.
          for (int half = 0; half < (kTransposed ? 2 : 1) && !has_filters; ++half) {
            const int channel = share.first_channel + half * kTileSide;
            copy_tile(stage + (2 + half) * kTileBytes, walk.filters, kTransposed ? chunk * kTileSide : channel,
                      kTransposed ? tap.index * walk.channels + channel : (tap.index * walk.chunks + chunk) * kTileSide,
                      filled);
          }
        }
        if (++index == walk.stages) index = 0, parity ^= 1, has_filters = walk.keeps_filters;
      }
    }
  }
}

template <class T, bool kTransposed>
__device__ __forceinline__ void multiply_tile(const Walk& walk, const Share& share, int tile, Accumulator& upper,
                                              Accumulator& lower) {
  const auto release = [&](int index) {
    if (threadIdx.x % kWarpSize == 0) share.emptied(index).arrive_in(0);
  };
  const int* first_tap = walk.first_taps + share.corner_of(tile);
  const int steps = (first_tap[1] - first_tap[0]) * walk.chunks;
  const int steps_before = (share.round_of(tile) * walk.first_taps[walk.corners] + first_tap[0]) * walk.chunks;
  int index = steps_before % walk.stages;
  int parity = steps_before / walk.stages & 1;
  int previous = 0;
  pin(upper);
  pin(lower);
  if (tile > 0) await_turn(tile % 2);
  for (int step = 0; step < steps; ++step) {
    share.filled(index).await(parity);
    const uint32_t stage = share.stage(index);
    const SharedOperand<kTransposed> filters{stage + 2 * kTileBytes};
    wgmma_fence();
    issue_wgmma<T>(upper, SharedOperand<false>{stage}, filters);
    issue_wgmma<T>(lower, SharedOperand<false>{stage + kTileBytes}, filters);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) release(previous);
    previous = index;
    if (++index == walk.stages) index = 0, parity ^= 1;
  }
  if (tile + 1 < share.tiles) give_turn(1 - tile % 2);
  wgmma_wait();
  pin(upper);
  pin(lower);
  release(previous);
}

#endif

}  // namespace mezzo::streaming
