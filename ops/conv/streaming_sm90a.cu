// Our kernel for deep layers on compute capability 9.0: the forward pass and the input's gradient, with batch norm's
// work on the way out. One warp streams patches and filters through a ring in shared memory, and two groups take tiles
// of 128 pixels by 128 channels in turn, so that each one's ending runs beside the other's products. A block keeps to
// its channels, so a thread's sums stay in registers, and filters that fit the ring are loaded once.

#include "mezzo/ops/batch_norm/norm_packs.cuh"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/conv/streaming.h"
#include "mezzo/ops/matmul/bulk_copy.cuh"

namespace mezzo {
namespace {

constexpr int kSide = 2 * kTileSide;
constexpr int kMaxStages = 5;
constexpr int kStageBytes = 4 * kTileBytes;
// A warp passes its 32 rows of a tile through shared memory, to hold them as packs.
constexpr int kWarpBytes = 32 * kSide * 2;
constexpr int kWarpsAt = kMaxStages * kStageBytes;
constexpr int kTableAt = kWarpsAt + 8 * kWarpBytes;
constexpr int kBarriersAt = kTableAt + kInverseDeviation * kSide * sizeof(float);
constexpr int kSharedBytes = kSwizzleBytes + kBarriersAt + 2 * kMaxStages * 8;

enum class Ending : uint8_t { kMoments, kGate, kNormalize };

// Where a tap lies in the patch, and in the weight.
struct Tap {
  uint8_t across;
  uint8_t down;
  uint16_t index;
};
constexpr int kMaxTaps = 49;

// An input's gradient at stride 2 is four convolutions, one for each corner of a square of 2x2 pixels, and each has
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

template <class T>
struct Problem : Walk {
  const float* coefficients;
  T* out;
  float* partial_sums;
  DeviceGate<T> gate;  // its `other` is a norm's addend too
  bool other_is_sparse;
  bool addend_may_mask;
  uint8_t* mask;  // for a ReLU after the addend
  OverflowFlag flag;
};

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
        if (++index == walk.stages) index = 0, parity ^= 1, has_filters = walk.keeps_filters;
      }
    }
  }
}

template <class T, bool kTransposed>
__device__ __forceinline__ void multiply_tile(const Walk& walk, const Share& share, int tile, ProductSums& upper,
                                              ProductSums& lower) {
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
    begin_products();
    start_product<T>(upper, SharedOperand<false>{stage}, filters);
    start_product<T>(lower, SharedOperand<false>{stage + kTileBytes}, filters);
    end_products();
    finish_products<1>();
    if (step > 0) release(previous);
    previous = index;
    if (++index == walk.stages) index = 0, parity ^= 1;
  }
  if (tile + 1 < share.tiles) give_turn(1 - tile % 2);
  finish_products();
  pin(upper);
  pin(lower);
  release(previous);
}

__device__ __forceinline__ int staged_place(int row, int piece) { return row * kSide * 2 + (piece ^ (row & 7)) * 16; }

// This thread's 16 packs of each tile, all of the same channels. Where half of the channels are missing, it has 8.
template <class T, Ending kEnding>
class TileEnds {
  static constexpr int kAtOnce = 8;

 public:
  __device__ __forceinline__ TileEnds(const Problem<T>& problem, const Share& share)
      : problem_(problem),
        share_(share),
        rounds_(problem.channels - share.first_channel > kTileSide ? 2 : 1),
        piece_(threadIdx.x % (8 * rounds_)),
        first_row_(threadIdx.x % kWarpSize / (8 * rounds_)),
        channel_(share.first_channel + piece_ * kPackSize) {}

  // Before the tile's products. Each lane locates one of the warp's rows.
  __device__ __forceinline__ void begin(int tile) {
    const int lane = threadIdx.x % kWarpSize;
    const int row = share_.top_of(tile) + lane / 16 * kTileSide + thread_in_group() / kWarpSize * 16 + lane % 16;
    const int2 pixels = pixels_of(row, share_.corner_of(tile));
    row_start_ = row < problem_.rows ? pixels.x * problem_.channels : -1;
    other_start_ = row < problem_.rows && problem_.gate.other != nullptr ? pixels.y * problem_.channels : -1;
    if constexpr (kEnding == Ending::kMoments) return;
    const DeviceGate<T>& gate = problem_.gate;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int channel = share_.first_channel + half * kTileSide;
      if (channel >= problem_.channels || row_start_ < 0) break;
      if (gate.x != nullptr) prefetch_line(gate.x + (row_start_ + channel));
      if (gate.mask != nullptr && half == 0) prefetch_line(gate.mask + (row_start_ + channel) / kPackSize);
      if (other_start_ >= 0) prefetch_line(gate.other + (other_start_ + channel));
    }
  }

  // The sums round here, once.
  template <bool kNormalizes>
  __device__ __forceinline__ void stage(const ProductSums& upper, const ProductSums& lower) const {
    const int lane = threadIdx.x % kWarpSize;
    const float* table = share_.floats_at(kTableAt) + lane % 4 * 2;
    float largest = 0;
#pragma unroll
    for (int square = 0; square < kSide / 16; ++square) {
      Floats<kPackSize> values[2];
#pragma unroll
      for (int eighth = 0; eighth < 2; ++eighth) {
        NormPack<2> norm;
        if constexpr (kNormalizes) norm = {table, kSide, square * 16 + eighth * 8};
#pragma unroll
        for (int k = 0; k < 8; ++k) {
          const int i = eighth * 4 + k % 4;
          const float sum = (k < 4 ? upper : lower)[square * kPackSize + i];
          largest = fmaxf(largest, fabsf(sum));
          values[k / 4][i] =
              kNormalizes ? normalized(sum, norm.mean[i % 2], norm.scale[i % 2], norm.shift[i % 2]) : sum;
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Pack<T, kPackSize> rounded = narrow<T>(values[half]);
        store_square<false>(staged() + staged_place(half * 16 + lane % 16, 2 * square + lane / 16),
                            reinterpret_cast<const uint4&>(rounded));
      }
    }
    if constexpr (kEnding == Ending::kNormalize)
      problem_.flag.raise_if(!is_finite(static_cast<float>(static_cast<T>(largest))));
    __syncwarp();
  }

  __device__ __forceinline__ void finish() {
    NormPack<kPackSize> norm{};
    if (kEnding == Ending::kGate && problem_.gate.x != nullptr && channel_ < problem_.channels)
      norm = {problem_.gate.coefficients, problem_.channels, channel_};
    Loaded now[kAtOnce];
    Loaded next[kAtOnce];
    fetch(0, now);
    if (rounds_ > 1) fetch(1, next);
#pragma unroll 1
    for (int round = 0; round < rounds_; ++round) {
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        const uint4 product = load_shared(staged() + staged_place(row_of(round, k), piece_));
        if (const int offset = offset_of(row_start_, round, k); offset >= 0)
          end(load_pack<kPackSize>(reinterpret_cast<const T*>(&product)), now[k], norm, offset);
      }
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) now[k] = next[k];
    }
    __syncwarp();
  }

  // By both groups: adds up the threads' sums in a fixed order, and stores them as this block's part.
  __device__ __forceinline__ void store_part() const {
    float* own = share_.floats_at(staged() - share_.start) + threadIdx.x % kWarpSize * kPackSize;
    store_pack(own, sums_.first);
    store_pack(own + 2 * kSide, sums_.second);
    sync_both_groups();
    const int which = threadIdx.x / kSide;
    const int channel = threadIdx.x % kSide;
    float total = 0;
    for (int first = 0; first < 2 * kSide && channel < rounds_ * kTileSide; first += rounds_ * kTileSide) {
#pragma unroll
      for (int warp = 0; warp < 8; ++warp)
        total += share_.floats_at(kWarpsAt + warp * kWarpBytes)[2 * which * kSide + first + channel];
    }
    if (share_.first_channel + channel < problem_.channels)
      problem_.partial_sums[(share_.part * 2 + which) * problem_.channels + share_.first_channel + channel] = total;
  }

  __device__ __forceinline__ static void sync_both_groups() {
    asm volatile("bar.sync 4, %0;" ::"n"(2 * kGroupThreads) : "memory");
  }

 private:
  using Loaded = typename DeviceGate<T>::template Loaded<kPackSize>;

  __device__ __forceinline__ uint32_t staged() const {
    return share_.start + kWarpsAt + threadIdx.x / kWarpSize * kWarpBytes;
  }
  __device__ __forceinline__ int row_of(int round, int k) const {
    return first_row_ + (round * kAtOnce + k) * (rounds_ > 1 ? 2 : 4);
  }
  // Of this thread's pack, from each lane's start of a row. Negative where there is none.
  __device__ __forceinline__ int offset_of(int starts, int round, int k) const {
    const int start = __shfl_sync(kFullWarp, starts, row_of(round, k));
    return start >= 0 && channel_ < problem_.channels ? start + channel_ : -1;
  }
  // The pixel that is written, and the one of `other` that is added to it, or -1.
  __device__ __forceinline__ int2 pixels_of(int row, int corner) const {
    if constexpr (kEnding != Ending::kGate) return {row, row};
    int image = row;
    const int w = problem_.by_width.split(image);
    const int h = problem_.by_height.split(image);
    if (problem_.corners > 1) {
      const int pixel = 4 * row - 2 * w + corner / 2 * 2 * problem_.width + corner % 2;
      return {pixel, !problem_.other_is_sparse ? pixel : corner == 0 ? row : -1};
    }
    const int sparse = (image * ((problem_.height + 1) / 2) + h / 2) * ((problem_.width + 1) / 2) + w / 2;
    return {row, !problem_.other_is_sparse ? row : (w | h) % 2 == 0 ? sparse : -1};
  }

  __device__ __forceinline__ void fetch(int round, Loaded (&into)[kAtOnce]) const {
    const DeviceGate<T>& gate = problem_.gate;
    const auto each_pack = [&](const void* tensor, int starts, auto load) {
      if (tensor == nullptr) return;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        if (const int offset = offset_of(starts, round, k); offset >= 0) load(into[k], offset);
      }
    };
    if (kEnding != Ending::kMoments)
      each_pack(gate.other, other_start_, [&](Loaded& to, int offset) { to.other.load(gate.other + offset); });
    if constexpr (kEnding == Ending::kGate) {
      each_pack(gate.x, row_start_, [&](Loaded& to, int offset) { to.x.load(gate.x + offset); });
      each_pack(gate.mask, row_start_, [&](Loaded& to, int offset) { to.open = gate.mask[offset >> 3]; });
    }
  }

  __device__ __forceinline__ void end(Pack<T, kPackSize> pack, const Loaded& loaded, const NormPack<kPackSize>& norm,
                                      unsigned offset) {
    if constexpr (kEnding == Ending::kMoments) {
      sums_.add_moments(widen(pack));
    } else if constexpr (kEnding == Ending::kGate) {
      pack = problem_.gate.pass(pack, loaded, norm, sums_);
    } else {
      Floats<kPackSize> values = widen(pack);
      add_watched(values, loaded.other.pack(), problem_.addend_may_mask, problem_.flag);
      if (problem_.mask != nullptr) problem_.mask[offset / kPackSize] = rectify_all(values);
      pack = narrow<T>(values);
    }
    store_pack(problem_.out + offset, pack);
  }

  const Problem<T>& problem_;
  const Share& share_;
  int rounds_;
  int piece_;
  int first_row_;
  int channel_;
  int row_start_ = 0;
  int other_start_ = 0;
  SumsPack<kPackSize> sums_;
};

template <class T, Ending kEnding>
__device__ __forceinline__ void take_tiles(const Problem<T>& problem, const Share& share, int group) {
  TileEnds<T, kEnding> ends(problem, share);
  const bool normalizes =
      kEnding == Ending::kNormalize || (kEnding == Ending::kGate && problem.coefficients != nullptr);
  if (normalizes) {
    for (int i = threadIdx.x; i < kInverseDeviation * kSide; i += 2 * kGroupThreads) {
      const int channel = min(share.first_channel + i % kSide, problem.channels - 1);
      share.floats_at(kTableAt)[i] = problem.coefficients[i / kSide * problem.channels + channel];
    }
    ends.sync_both_groups();
  }
  for (int tile = group; tile < share.tiles; tile += 2) {
    ends.begin(tile);
    // Left unset, they would count as live all round the loop, and leave the ending no registers.
    ProductSums upper = {};
    ProductSums lower = {};
    multiply_tile<T, kEnding == Ending::kGate>(problem, share, tile, upper, lower);
    normalizes ? ends.template stage<true>(upper, lower) : ends.template stage<false>(upper, lower);
    ends.finish();
  }
  if (kEnding != Ending::kNormalize && problem.partial_sums != nullptr) ends.store_part();
}

#endif

template <class T, Ending kEnding>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    streaming_kernel([[maybe_unused]] const __grid_constant__ Problem<T> problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // Those two follow a pass in ascending order, whose end is still in L2.
  const Share share(problem, kEnding != Ending::kMoments);
  if (threadIdx.x < kMaxStages) {
    share.filled(threadIdx.x).start(1);
    share.emptied(threadIdx.x).start(4);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  if (threadIdx.x == 2 * kGroupThreads)
    asm volatile("prefetch.tensormap [%0];\nprefetch.tensormap [%1];" ::"l"(&problem.source), "l"(&problem.filters));
  __syncthreads();
  await_inputs();
  if (const int group = own_group(); group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (thread_in_group() == 0) load_tiles<kEnding == Ending::kGate>(problem, share);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    take_tiles<T, kEnding>(problem, share, group);
  }
#endif
}

// One tap of 128 patches at a time, with zeros for the padding.
CUtensorMap patches_of(const Tensor& image, const Walk& walk) {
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

CUtensorMap rows_of(const Tensor& tensor, int64_t width, unsigned tile_rows) {
  return tiles_of(tensor.data(), {width, tensor.numel() / width}, {1, width}, tile_rows);
}

// An input's gradient is a convolution of dy with the filters turned round.
void list_taps(const ConvAxis& axis, bool transposed, Walk& walk) {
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

Walk walk_for(const ConvTask& task) {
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

template <class T, Ending kEnding>
void launch_streaming(const Problem<T>& problem) {
  auto* kernel = streaming_kernel<T, kEnding>;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
             "preparing a kernel");
  launch(kernel, {static_cast<unsigned>(problem.parts * problem.across), 3 * kGroupThreads, kSharedBytes}, problem);
}

WithSums run_streaming(const ConvTask& task) {
  const Walk walk = walk_for(task);
  const WithSums result = task.new_result(walk.parts);
  Gate gate = task.gate;
  if (task.sparse_addend.defined()) gate.other = task.sparse_addend;
  with_half_type(task.dtype, [&]<class T>(T) {
    const Problem<T> problem{walk,
                             data_or_null<float>(task.coefficients),
                             result.values.data<T>(),
                             data_or_null<float>(result.partial_sums),
                             DeviceGate<T>(gate),
                             task.sparse_addend.defined()};
    task.pass == ConvPass::kForward ? launch_streaming<T, Ending::kMoments>(problem)
                                    : launch_streaming<T, Ending::kGate>(problem);
  });
  return result;
}

}  // namespace

bool suits_streaming(Cuda, const ConvTask& task) {
  const ConvGeometry& geometry = task.geometry;
  const auto& [batch, rows, columns, in, out, groups] = geometry;
  const bool transposed = task.pass == ConvPass::kInputGradient;
  const int64_t of_x = geometry.in_elements();
  const int64_t of_y = geometry.out_pixels() * out;
  const bool has_squares = rows.length % 2 == 0 && columns.length % 2 == 0 && rows.filter > 1 && rows.dilation == 1;
  // Drivers up to 13.1 describe the patches of under 128 KiB wrongly.
  const bool can_gather = (transposed ? of_y : of_x) >= 1 << 16 && (transposed ? out : in) % kTileSide == 0 &&
                          rows.filter == columns.filter && rows.stride == columns.stride &&
                          rows.padding == columns.padding && rows.dilation == columns.dilation &&
                          rows.stride <= (!transposed || has_squares ? 2 : 1) && rows.padding < rows.reach() &&
                          rows.filter * rows.filter <= kMaxTaps && rows.reach() <= 64;
  return has_warpgroups() && task.pass != ConvPass::kWeightGradient && is_half(task.dtype) && groups == 1 &&
         in % kPackSize == 0 && out % kPackSize == 0 && std::min(in, out) >= kTileSide &&
         (geometry.is_pointwise(1) || can_gather) &&
         std::max(of_x, of_y) + 4 * kSide * std::max(in, out) < int64_t{1} << 31;
}

ConvCandidates streaming_candidates(Cuda, const ConvTask& task) {
  if (!suits_streaming(Cuda{}, task) || !(task.with_sums || task.must_stream())) return {};
  return {{"Mezzo streaming", run_streaming}};
}

Normalized convolve_and_normalize(Cuda, const ConvTask& task, const Normalization& after) {
  Normalized result{task.new_result().values};
  if (after.relu) result.mask = Tensor::empty({result.values.numel() / kPackSize}, DType::kUInt8, task.device);
  with_half_type(task.dtype, [&]<class T>(T) {
    launch_streaming<T, Ending::kNormalize>({walk_for(task), task.coefficients.data<float>(), result.values.data<T>(),
                                             nullptr, DeviceGate<T>({.other = after.addend}), false,
                                             after.addend_may_mask, data_or_null<uint8_t>(result.mask),
                                             overflow_flag(task.device)});
  });
  return result;
}

}  // namespace mezzo
