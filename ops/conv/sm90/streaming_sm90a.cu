// Our kernel for deep layers on compute capability 9.0: the forward pass and the dgrad, with batch norm's
// work on the way out. Each group's epilogue runs beside the other's wgmmas, and a thread's sums stay in registers.

#include "mezzo/ops/conv/sm90/streaming.h"
#include "mezzo/ops/conv/sm90/streaming_walk.cuh"

namespace mezzo {
namespace streaming {
namespace {

enum class EpilogueKind : uint8_t { kMoments, kGate, kNormalize };

template <class T>
struct Problem : Walk {
  const float* coefficients;
  T* out;
  float* partial_sums;
  DeviceBackwardEpilogue<T> epilogue;  // its `other` is a norm's addend too
  bool other_is_sparse;
  bool addend_may_mask;
  uint8_t* mask;  // for a ReLU after the addend
  OverflowFlag flag;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ __forceinline__ int staged_place(int row, int piece) { return row * kSide * 2 + (piece ^ (row & 7)) * 16; }

// This thread's 16 packs of each tile, all of the same channels. Where half of the channels are missing, it has 8.
template <class T, EpilogueKind kEpilogue>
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

  // Before the tile's wgmmas. Each lane locates one of the warp's rows.
  __device__ __forceinline__ void begin(int tile) {
    const int lane = threadIdx.x % kWarpSize;
    const int row = share_.top_of(tile) + lane / 16 * kTileSide + thread_in_group() / kWarpSize * 16 + lane % 16;
    const int2 pixels = pixels_of(row, share_.corner_of(tile));
    row_start_ = row < problem_.rows ? pixels.x * problem_.channels : -1;
    x_start_ = row < problem_.rows ? pixels.x * (problem_.channels + problem_.epilogue.x.gap()) : -1;
    other_start_ = row < problem_.rows && problem_.epilogue.other != nullptr ? pixels.y * problem_.channels : -1;
    if constexpr (kEpilogue == EpilogueKind::kMoments) return;
    const DeviceBackwardEpilogue<T>& epilogue = problem_.epilogue;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int channel = share_.first_channel + half * kTileSide;
      if (channel >= problem_.channels || row_start_ < 0) break;
      if (epilogue.x) prefetch_line(epilogue.x.at({x_start_ + channel}));
      if (epilogue.mask != nullptr && half == 0) prefetch_line(epilogue.mask + (row_start_ + channel) / kPackSize);
      if (other_start_ >= 0) prefetch_line(epilogue.other + (other_start_ + channel));
    }
  }

  // The sums round here, once.
  template <bool kNormalizes>
  __device__ __forceinline__ void stage(const Accumulator& upper, const Accumulator& lower) const {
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
          values[k / 4][i] = kNormalizes ? normalized(sum, norm.mean[i % 2], norm.scale[i % 2], norm.bias[i % 2]) : sum;
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Pack<T, kPackSize> rounded = narrow<T>(values[half]);
        store_square<false>(staged() + staged_place(half * 16 + lane % 16, 2 * square + lane / 16),
                            reinterpret_cast<const uint4&>(rounded));
      }
    }
    if constexpr (kEpilogue == EpilogueKind::kNormalize)
      problem_.flag.raise_if(!is_finite(static_cast<float>(static_cast<T>(largest))));
    __syncwarp();
  }

  __device__ __forceinline__ void finish() {
    NormPack<kPackSize> norm{};
    if (kEpilogue == EpilogueKind::kGate && problem_.epilogue.x && channel_ < problem_.channels)
      norm = {problem_.epilogue.coefficients, problem_.channels, channel_};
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
  using Loaded = typename DeviceBackwardEpilogue<T>::template Loaded<kPackSize>;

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
    if constexpr (kEpilogue != EpilogueKind::kGate) return {row, row};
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
    const DeviceBackwardEpilogue<T>& epilogue = problem_.epilogue;
    const auto each_pack = [&](const auto& tensor, int starts, auto load) {
      if (!tensor) return;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        if (const int offset = offset_of(starts, round, k); offset >= 0) load(into[k], offset);
      }
    };
    if (kEpilogue != EpilogueKind::kMoments)
      each_pack(epilogue.other, other_start_, [&](Loaded& to, int offset) { to.other.load(epilogue.other + offset); });
    if constexpr (kEpilogue == EpilogueKind::kGate) {
      each_pack(epilogue.x, x_start_, [&](Loaded& to, int offset) { to.x.load(epilogue.x.at({offset})); });
      each_pack(epilogue.mask, row_start_, [&](Loaded& to, int offset) { to.open = epilogue.mask[offset >> 3]; });
    }
  }

  __device__ __forceinline__ void end(Pack<T, kPackSize> pack, const Loaded& loaded, const NormPack<kPackSize>& norm,
                                      unsigned offset) {
    if constexpr (kEpilogue == EpilogueKind::kMoments) {
      sums_.add_moments(widen(pack));
    } else if constexpr (kEpilogue == EpilogueKind::kGate) {
      pack = problem_.epilogue.pass(pack, loaded, norm, sums_);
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
  int x_start_ = 0;  // with the gaps before it
  int other_start_ = 0;
  SumsPack<kPackSize> sums_;
};

template <class T, EpilogueKind kEpilogue>
__device__ __forceinline__ void take_tiles(const Problem<T>& problem, const Share& share, int group) {
  TileEnds<T, kEpilogue> ends(problem, share);
  const bool normalizes =
      kEpilogue == EpilogueKind::kNormalize || (kEpilogue == EpilogueKind::kGate && problem.coefficients != nullptr);
  if (normalizes) {
    for (int i = threadIdx.x; i < kInverseDeviation * kSide; i += 2 * kGroupThreads) {
      const int channel = min(share.first_channel + i % kSide, problem.channels - 1);
      share.floats_at(kTableAt)[i] = problem.coefficients[i / kSide * problem.channels + channel];
    }
    ends.sync_both_groups();
  }
  for (int tile = group; tile < share.tiles; tile += 2) {
    ends.begin(tile);
    // Left unset, they would count as live all round the loop, and leave the epilogue no registers.
    Accumulator upper = {};
    Accumulator lower = {};
    multiply_tile<T, kEpilogue == EpilogueKind::kGate>(problem, share, tile, upper, lower);
    normalizes ? ends.template stage<true>(upper, lower) : ends.template stage<false>(upper, lower);
    ends.finish();
  }
  if (kEpilogue != EpilogueKind::kNormalize && problem.partial_sums != nullptr) ends.store_part();
}

#endif

template <class T, EpilogueKind kEpilogue>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    streaming_kernel([[maybe_unused]] const __grid_constant__ Problem<T> problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // Those two follow a pass in ascending order, whose end is still in L2.
  const Share share(problem, kEpilogue != EpilogueKind::kMoments);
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
    if (own_warp() % 4 == 0) load_tiles<kEpilogue == EpilogueKind::kGate>(problem, share);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    take_tiles<T, kEpilogue>(problem, share, group);
  }
#endif
}

template <class T, EpilogueKind kEpilogue>
void launch_streaming(const Problem<T>& problem) {
  auto* kernel = streaming_kernel<T, kEpilogue>;
  allow_shared_memory(kernel, kSharedBytes);
  launch(kernel, {static_cast<unsigned>(problem.parts * problem.across), 3 * kGroupThreads, kSharedBytes}, problem);
}

WithSums run_streaming(const ConvTask& task) {
  const Walk walk = walk_for(task);
  const WithSums result = task.new_result(walk.parts);
  BackwardEpilogue epilogue = task.epilogue;
  if (task.sparse_addend.defined()) epilogue.other = task.sparse_addend;
  with_half_type(task.dtype, [&]<class T>(T) {
    const Problem<T> problem{walk,
                             data_or_null<float>(task.coefficients),
                             result.values.data<T>(),
                             data_or_null<float>(result.partial_sums),
                             DeviceBackwardEpilogue<T>(epilogue),
                             task.sparse_addend.defined()};
    task.pass == ConvPass::kForward ? launch_streaming<T, EpilogueKind::kMoments>(problem)
                                    : launch_streaming<T, EpilogueKind::kGate>(problem);
  });
  return result;
}

}  // namespace
}  // namespace streaming

bool suits_streaming(Cuda, const ConvTask& task) {
  using streaming::kMaxTaps, streaming::kSide;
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
  return {{"Mezzo streaming", streaming::run_streaming}};
}

Normalized convolve_and_normalize(Cuda, const ConvTask& task, const Normalization& after) {
  Normalized result{task.new_result().values};
  if (after.relu) result.mask = Tensor::empty({result.values.numel() / kPackSize}, DType::kUInt8, task.device);
  with_half_type(task.dtype, [&]<class T>(T) {
    streaming::launch_streaming<T, streaming::EpilogueKind::kNormalize>(
        {streaming::walk_for(task), task.coefficients.data<float>(), result.values.data<T>(), nullptr,
         DeviceBackwardEpilogue<T>({.other = after.addend}), false, after.addend_may_mask,
         data_or_null<uint8_t>(result.mask), overflow_flag(task.device)});
  });
  return result;
}

}  // namespace mezzo
