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

// The pixels and channels are those that are written.
struct Walk {
  CUtensorMap source;
  CUtensorMap more;
  CUtensorMap filters;
  int pixels;
  int channels;
  Divisor by_width;
  Divisor by_height;
  int sparse_width;
  int sparse_height;
  bool gathers;  // patches, and not plain rows
  int filter;
  int stride;
  int padding;
  int dilation;
  int chunks;  // of 64 channels that are read
  int own_chunks;
  int steps;
  int stages;
  int together;  // blocks that share each load of the filters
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
  __device__ Share(const Walk& of, bool descends) : start(start_of_tiles()), rank(blockIdx.x % of.together) {
    const int cluster = blockIdx.x / of.together;
    const int down = ((of.pixels + kSide - 1) / kSide + of.together - 1) / of.together * of.together;
    first_channel = cluster % of.across * kSide;
    part = cluster / of.across * of.together + rank;
    tiles = (down - part + of.parts - 1) / of.parts;
    first_top = (descends ? down - 1 - part : part) * kSide;
    pitch = (descends ? -of.parts : of.parts) * kSide;
  }

  __device__ int top_of(int tile) const { return first_top + tile * pitch; }
  __device__ uint32_t stage(int index) const { return start + index * kStageBytes; }
  __device__ Barrier filled(int index) const { return {start + kBarriersAt + index * 8}; }
  __device__ Barrier emptied(int index) const { return filled(kMaxStages + index); }
  __device__ float* floats_at(int offset) const {
    return static_cast<float*>(__cvta_shared_to_generic(start + offset));
  }

  uint32_t start;
  int rank;
  int first_channel;
  int part;
  int tiles;
  int first_top;
  int pitch;
};

template <bool kTransposed>
__device__ void load_tiles(const Walk& walk, const Share& share) {
  const bool keeps_filters = walk.together == 1 && walk.stages % walk.steps == 0;
  const int taps = walk.filter * walk.filter;
  bool has_filters = false;
  for (int tile = 0, index = 0, parity = 1; tile < share.tiles; ++tile) {
    const int top = share.top_of(tile);
    int image = top;
    const int left = walk.by_width.split(image) * walk.stride - walk.padding;
    const int upper = walk.by_height.split(image) * walk.stride - walk.padding;
    for (int tap = 0, r = 0, s = 0; tap < taps; ++tap) {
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
              "h"(static_cast<uint16_t>(s * walk.dilation)), "h"(static_cast<uint16_t>(r * walk.dilation))
              : "memory");
        } else if (chunk < walk.own_chunks) {
          copy_tile(stage, walk.source, top, chunk * kTileSide, filled);
        } else {
          copy_tile(stage, walk.more, top, (chunk - walk.own_chunks) * kTileSide, filled);
        }
        for (int half = share.rank; half < 2 && !has_filters; half += walk.together) {
          const int channel = share.first_channel + half * kTileSide;
          copy_tile(stage + (2 + half) * kTileBytes, walk.filters, kTransposed ? chunk * kTileSide : channel,
                    kTransposed ? (taps - 1 - tap) * walk.channels + channel : (tap * walk.chunks + chunk) * kTileSide,
                    filled, walk.together == 2);
        }
        if (++index == walk.stages) index = 0, parity ^= 1, has_filters = keeps_filters;
      }
      if (++s == walk.filter) s = 0, ++r;
    }
  }
}

template <class T, bool kTransposed>
__device__ __forceinline__ void multiply_tile(const Walk& walk, const Share& share, int tile, ProductSums& upper,
                                              ProductSums& lower) {
  const int lane = threadIdx.x % kWarpSize;
  const auto release = [&](int index) {
    if (lane < walk.together) share.emptied(index).arrive_in(lane);
  };
  if (tile > 0) await_turn(tile % 2);
  int index = tile * walk.steps % walk.stages;
  int parity = tile * walk.steps / walk.stages & 1;
  int previous = 0;
  for (int step = 0; step < walk.steps; ++step) {
    share.filled(index).await(parity);
    const uint32_t stage = share.stage(index);
    const SharedOperand<kTransposed> filters{stage + 2 * kTileBytes};
    begin_products();
    start_product<T>(upper, SharedOperand<false>{stage}, filters, step > 0);
    start_product<T>(lower, SharedOperand<false>{stage + kTileBytes}, filters, step > 0);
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

// This thread's 16 packs of each tile, all of the same channels, four at a time.
template <class T, Ending kEnding>
class TileEnds {
  static constexpr int kAtOnce = 4;
  static constexpr int kRounds = 4;

 public:
  __device__ __forceinline__ TileEnds(const Problem<T>& problem, const Share& share)
      : problem_(problem), share_(share), channel_(share.first_channel + threadIdx.x % 16 * kPackSize) {}

  // Before the tile's products.
  __device__ __forceinline__ void begin(int top) {
    top_ = top + thread_in_group() / kWarpSize * 16 + threadIdx.x % kWarpSize / 16;
    if constexpr (kEnding == Ending::kMoments) return;
    fetch(0);
    const int pixel = top + thread_in_group();
    const int other = pixel_of_other(pixel);
    for (int channel = share_.first_channel; channel < min(share_.first_channel + kSide, problem_.channels);
         channel += kTileSide) {
      if (pixel >= problem_.pixels) break;
      if (problem_.gate.x != nullptr) prefetch_line(problem_.gate.x + (pixel * problem_.channels + channel));
      if (problem_.gate.mask != nullptr) prefetch_line(problem_.gate.mask + (pixel * problem_.channels + channel) / 8);
      if (other >= 0) prefetch_line(problem_.gate.other + (other * problem_.channels + channel));
    }
  }

  // The sums round here, once.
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
        if constexpr (kEnding != Ending::kMoments) norm = {table, kSide, square * 16 + eighth * 8};
#pragma unroll
        for (int k = 0; k < 8; ++k) {
          const int i = eighth * 4 + k % 4;
          const float sum = (k < 4 ? upper : lower)[square * kPackSize + i];
          largest = fmaxf(largest, fabsf(sum));
          values[k / 4][i] = kEnding == Ending::kMoments
                                 ? sum
                                 : normalized(sum, norm.mean[i % 2], norm.scale[i % 2], norm.shift[i % 2]);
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
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      Fetched now[kAtOnce];
      uint4 products[kAtOnce];
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        products[k] = load_shared(
            staged() + staged_place((round * kAtOnce + k) * 2 + threadIdx.x % kWarpSize / 16, threadIdx.x % 16));
        now[k] = next_[k];
      }
      if (kEnding != Ending::kMoments && round + 1 < kRounds) fetch(round + 1);
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        if (const int pixel = pixel_of(round, k); is_inside(pixel))
          end(as_pack(products[k]), now[k], norm, pixel * problem_.channels + channel_);
      }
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
    for (int i = 0; i < 16; ++i)
      total += share_.floats_at(kWarpsAt + i / 2 * kWarpBytes)[(2 * which + i % 2) * kSide + channel];
    if (share_.first_channel + channel < problem_.channels)
      problem_.partial_sums[(share_.part * 2 + which) * problem_.channels + share_.first_channel + channel] = total;
  }

  __device__ __forceinline__ static void sync_both_groups() {
    asm volatile("bar.sync 4, %0;" ::"n"(2 * kGroupThreads) : "memory");
  }

 private:
  // As words, or the compiler would take each load apart at once.
  struct Fetched {
    uint4 x;
    uint4 other;
    unsigned open;
  };

  __device__ __forceinline__ static Pack<T, kPackSize> as_pack(const uint4& words) {
    return load_pack<kPackSize>(reinterpret_cast<const T*>(&words));
  }
  __device__ __forceinline__ uint32_t staged() const {
    return share_.start + kWarpsAt + threadIdx.x / kWarpSize * kWarpBytes;
  }
  __device__ __forceinline__ int pixel_of(int round, int k) const {
    return top_ + round / 2 * kTileSide + round % 2 * 8 + 2 * k;
  }
  __device__ __forceinline__ bool is_inside(int pixel) const {
    return pixel < problem_.pixels && channel_ < problem_.channels;
  }
  // -1 where nothing is added.
  __device__ __forceinline__ int pixel_of_other(int pixel) const {
    if (kEnding != Ending::kGate || !problem_.other_is_sparse) return problem_.gate.other != nullptr ? pixel : -1;
    const int w = problem_.by_width.split(pixel);
    const int h = problem_.by_height.split(pixel);
    return ((w | h) & 1) != 0 ? -1 : (pixel * problem_.sparse_height + (h >> 1)) * problem_.sparse_width + (w >> 1);
  }

  __device__ __forceinline__ void fetch(int round) {
    const DeviceGate<T>& gate = problem_.gate;
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      next_[k] = {.open = ~0U};
      const int pixel = pixel_of(round, k);
      if (!is_inside(pixel)) continue;
      if (const int other = pixel_of_other(pixel); other >= 0)
        next_[k].other = *reinterpret_cast<const uint4*>(gate.other + (other * problem_.channels + channel_));
      if constexpr (kEnding == Ending::kGate) {
        const unsigned offset = pixel * problem_.channels + channel_;
        if (gate.x != nullptr) next_[k].x = *reinterpret_cast<const uint4*>(gate.x + offset);
        if (gate.mask != nullptr) next_[k].open = gate.mask[offset / kPackSize];
      }
    }
  }

  __device__ __forceinline__ void end(Pack<T, kPackSize> pack, const Fetched& fetched, const NormPack<kPackSize>& norm,
                                      unsigned offset) {
    if constexpr (kEnding == Ending::kMoments) {
      sums_.add_moments(widen(pack));
    } else if constexpr (kEnding == Ending::kGate) {
      pack = problem_.gate.pass(pack, {as_pack(fetched.x), as_pack(fetched.other), fetched.open}, norm, sums_);
    } else {
      Floats<kPackSize> values = widen(pack);
      add_watched(values, as_pack(fetched.other), problem_.addend_may_mask, problem_.flag);
      if (problem_.mask != nullptr) problem_.mask[offset / kPackSize] = rectify_all(values);
      pack = narrow<T>(values);
    }
    store_pack(problem_.out + offset, pack);
  }

  const Problem<T>& problem_;
  const Share& share_;
  int channel_;
  int top_ = 0;
  Fetched next_[kAtOnce] = {};
  SumsPack<kPackSize> sums_;
};

template <class T, Ending kEnding>
__device__ __forceinline__ void take_tiles(const Problem<T>& problem, const Share& share, int group) {
  TileEnds<T, kEnding> ends(problem, share);
  if constexpr (kEnding != Ending::kMoments) {
    for (int i = threadIdx.x; i < kInverseDeviation * kSide; i += 2 * kGroupThreads) {
      const int channel = min(share.first_channel + i % kSide, problem.channels - 1);
      share.floats_at(kTableAt)[i] = problem.coefficients != nullptr
                                         ? problem.coefficients[i / kSide * problem.channels + channel]
                                         : static_cast<float>(i / kSide == kScale);
    }
    ends.sync_both_groups();
  }
  for (int tile = group; tile < share.tiles; tile += 2) {
    ProductSums upper;
    ProductSums lower;
    ends.begin(share.top_of(tile));
    multiply_tile<T, kEnding == Ending::kGate>(problem, share, tile, upper, lower);
    ends.stage(upper, lower);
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
    share.emptied(threadIdx.x).start(4 * problem.together);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  sync_cluster();
  await_inputs();
  // No block may end while its partner can still write to it.
  if (const int group = own_group(); group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (thread_in_group() == 0) load_tiles<kEnding == Ending::kGate>(problem, share);
    __syncwarp();
    sync_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    take_tiles<T, kEnding>(problem, share, group);
    sync_cluster();
  }
#endif
}

// One tap of 128 patches at a time, with zeros for the padding.
CUtensorMap patches_of(const Tensor& image, const Walk& walk) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  const Shape& shape = image.shape();
  const std::vector<cuuint64_t> sizes(shape.rbegin(), shape.rend());
  const cuuint64_t bytes[] = {2 * sizes[0], 2 * sizes[0] * sizes[1], 2 * sizes[0] * sizes[1] * sizes[2]};
  const int beyond = walk.padding - (walk.filter - 1) * walk.dilation;
  const int lower[] = {-walk.padding, -walk.padding};
  const int upper[] = {beyond, beyond};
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

int steps_of(const ConvTask& task) {
  const auto& [batch, rows, columns, in, out, groups] = task.geometry;
  const int64_t depth = task.pass == ConvPass::kForward ? in : out + (task.more_dy.defined() ? in : 0);
  return static_cast<int>(ceil_div(depth, kTileSide) * rows.filter * columns.filter);
}

// An input's gradient is a convolution of dy with the filters turned round.
Walk walk_for(const ConvTask& task, int together) {
  const bool transposed = task.pass == ConvPass::kInputGradient;
  const ConvAxis& axis = task.geometry.rows;
  const Tensor& source = transposed ? task.dy : task.x;
  const Shape written = transposed ? task.geometry.x_shape() : task.geometry.y_shape();
  Walk walk{.filters = rows_of(task.weight, task.geometry.patch_size(), kTileSide),
            .pixels = static_cast<int>(written[0] * written[1] * written[2]),
            .channels = static_cast<int>(written[3]),
            .by_width = Divisor(written[2]),
            .by_height = Divisor(written[1]),
            .sparse_width = static_cast<int>(ceil_div(written[2], 2)),
            .sparse_height = static_cast<int>(ceil_div(written[1], 2)),
            .gathers = !task.geometry.is_pointwise(1),
            .filter = static_cast<int>(axis.filter),
            .stride = static_cast<int>(axis.stride),
            .padding = static_cast<int>(transposed ? axis.reach() - 1 - axis.padding : axis.padding),
            .dilation = static_cast<int>(axis.dilation),
            .own_chunks = static_cast<int>(ceil_div(source.size(-1), kTileSide)),
            .steps = steps_of(task),
            .together = together};
  walk.source = walk.gathers ? patches_of(source, walk) : rows_of(source, source.size(-1), kSide);
  if (task.more_dy.defined()) walk.more = rows_of(task.more_dy, walk.channels, kSide);
  walk.chunks = walk.steps / (walk.filter * walk.filter);
  walk.stages = walk.steps <= kMaxStages ? kMaxStages / walk.steps * walk.steps : kMaxStages;
  walk.across = static_cast<int>(ceil_div(walk.channels, kSide));
  walk.parts = together * static_cast<int>(std::clamp<int64_t>(cuda_context().sm_count / together / walk.across, 1,
                                                               ceil_div(walk.pixels, kSide * together)));
  return walk;
}

template <class T, Ending kEnding>
void launch_streaming(const Problem<T>& problem) {
  auto* kernel = streaming_kernel<T, kEnding>;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
             "preparing a kernel");
  launch(kernel,
         {static_cast<unsigned>(problem.parts * problem.across), 3 * kGroupThreads, kSharedBytes,
          static_cast<unsigned>(problem.together)},
         problem);
}

WithSums run_streaming(const ConvTask& task, int together) {
  const Walk walk = walk_for(task, together);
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

// Pairs halve the filters' traffic, where those do not stay.
int best_guess_together(const ConvTask& task) { return steps_of(task) > kMaxStages ? 2 : 1; }

}  // namespace

bool suits_streaming(Cuda, const ConvTask& task) {
  const ConvGeometry& geometry = task.geometry;
  const auto& [batch, rows, columns, in, out, groups] = geometry;
  const bool transposed = task.pass == ConvPass::kInputGradient;
  const int64_t of_x = batch * rows.length * columns.length * in;
  const int64_t of_y = geometry.out_pixels() * out;
  // Drivers up to 13.1 describe the patches of under 128 KiB wrongly.
  const bool can_gather = (transposed ? of_y : of_x) >= 1 << 16 && (transposed ? out : in) % kTileSide == 0 &&
                          rows.filter == columns.filter && rows.stride == columns.stride &&
                          rows.padding == columns.padding && rows.dilation == columns.dilation &&
                          rows.stride <= (transposed ? 1 : 2) && rows.padding < rows.reach() && rows.reach() <= 64;
  return has_warpgroups() && task.pass != ConvPass::kWeightGradient && is_half(task.dtype) && groups == 1 &&
         in % kPackSize == 0 && out % kPackSize == 0 && std::min(in, out) >= kTileSide &&
         (geometry.is_pointwise(1) || can_gather) &&
         std::max(of_x, of_y) + 4 * kSide * std::max(in, out) < int64_t{1} << 31;
}

ConvCandidates streaming_candidates(Cuda, const ConvTask& task) {
  if (!suits_streaming(Cuda{}, task) || !(task.with_sums || task.must_stream())) return {};
  ConvCandidates candidates;
  for (int together = best_guess_together(task); together > 0; --together) {
    candidates.push_back({together == 2 ? "Mezzo streaming, in pairs" : "Mezzo streaming",
                          [together](const ConvTask& of) { return run_streaming(of, together); }});
  }
  return candidates;
}

Normalized convolve_and_normalize(Cuda, const ConvTask& task, const Normalization& after) {
  Normalized result{task.new_result().values};
  if (after.relu) result.mask = Tensor::empty({result.values.numel() / kPackSize}, DType::kUInt8, task.device);
  with_half_type(task.dtype, [&]<class T>(T) {
    launch_streaming<T, Ending::kNormalize>({walk_for(task, best_guess_together(task)), task.coefficients.data<float>(),
                                             result.values.data<T>(), nullptr, DeviceGate<T>({.other = after.addend}),
                                             false, after.addend_may_mask, data_or_null<uint8_t>(result.mask),
                                             overflow_flag(task.device)});
  });
  return result;
}

}  // namespace mezzo
