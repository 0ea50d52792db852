// Our kernel for 1x1 and 3x3 filters at stride 1 on compute capability 9.0: the forward pass and the dgrad.
// A block keeps the filters of 64 or 128 channels in shared memory. Its groups of four warps each take tile after tile
// of pixels, so that one's loads hide behind another's wgmmas. A tile is loaded once, with its halo, and
// the nine taps read it at nine offsets. Batch norm's work is done on the way out. Channels beyond the last are zeros.

#include <string>

#include "mezzo/ops/batch_norm/norm_packs.cuh"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/conv/positions.cuh"
#include "mezzo/ops/matmul/sm90/wgmma.cuh"

namespace mezzo {
namespace {

constexpr int kMaxGroups = 4;

struct Layout {
  Positions positions;
  int depth;     // channels that are read; a chunk is 64 of them
  int channels;  // that are written
  int taps;
  int channel_blocks;
  int filter_bytes;
  int chunk_bytes;  // one chunk of a tile and its halo
  int chunks;
  int chunks_at_once;
  int group_bytes;
};

template <class T>
struct Problem : Layout {
  const T* source;
  const T* weight;
  T* out;
  float* partial_sums;
  DeviceBackwardEpilogue<T> epilogue;
  bool has_settled_weight;
};

// A tile is 64 pixels by 128 channels (`across` is 2), or 128 by 64, which is computed transposed.
constexpr int tile_channels(int across) { return across * kTileSide; }
constexpr int tile_rows(int across) { return 2 / across * kTileSide; }

template <class T, int kAcross, bool kTransposed, bool kWithSums>
class Group {
 public:
  static constexpr int kChannels = tile_channels(kAcross);
  static constexpr int kRows = tile_rows(kAcross);
  // On the way out, a thread keeps to one pack of channels.
  static constexpr int kLanes = kChannels / kPackSize;
  static constexpr int kRowStep = kGroupThreads / kLanes;

  __device__ Group(const Problem<T>& problem, std::byte* shared)
      : problem_(problem),
        filters_(shared),
        buffer_(shared + problem.filter_bytes + own_group() * problem.group_bytes),
        first_channel_(blockIdx.x % problem.channel_blocks * kChannels) {}

  // By the whole block. The layout is [chunk][tap][kAcross] tiles.
  __device__ __forceinline__ void stage_filters() const {
    for (int i = threadIdx.x; i < problem_.filter_bytes / 16; i += blockDim.x) {
      const int piece = i % 8;
      const int row = i / 8 % kTileSide;
      const int tile = i / (8 * kTileSide);
      const int channel = first_channel_ + tile % kAcross * kTileSide;
      const int tap = tile / kAcross % problem_.taps;
      const int inner = tile / kAcross / problem_.taps * kTileSide;
      const int offset = kTransposed
                             ? ((inner + row) * problem_.taps + problem_.taps - 1 - tap) * problem_.channels + channel
                             : ((channel + row) * problem_.taps + tap) * problem_.depth + inner;
      const bool present = inner + (kTransposed ? row : piece * kPackSize) < problem_.depth &&
                           channel + (kTransposed ? piece * kPackSize : row) < problem_.channels;
      copy_piece(shared_address(filters_) + swizzled(i / 8, piece),
                 problem_.weight + (present ? offset + piece * kPackSize : 0), present);
    }
  }

  // Likewise. They have left L2 since the forward pass.
  __device__ __forceinline__ void prefetch_coefficients() const {
    if (kTransposed && kWithSums && threadIdx.x < kInverseDeviation * kLanes && own_channel() < problem_.channels)
      prefetch_line(problem_.epilogue.coefficients + threadIdx.x / kLanes * problem_.channels + own_channel());
  }

  // Left alone, the groups would stay in step, and all load, then all multiply. So where a tile is one load, they
  // multiply in turn. `successor` is the group with the block's next tile, or -1.
  __device__ __forceinline__ void run_tile(int first, bool has_predecessor, int successor) {
    Accumulator sums = {};
    const int chunks = problem_.chunks;
    const bool in_turn = problem_.chunks_at_once == chunks;
    if constexpr (kTransposed && kWithSums) {
      if (const int pixel = problem_.positions.pixel_at(first + thread_in_group() / kAcross); pixel >= 0)
        problem_.epilogue.prefetch(pixel * problem_.channels + first_channel_ + thread_in_group() % kAcross * kTileSide,
                                   pixel);
    }
    for (int chunk = 0; chunk < chunks; chunk += problem_.chunks_at_once) {
      const int count = min(problem_.chunks_at_once, chunks - chunk);
      load(first, chunk, count);
      if (in_turn && has_predecessor) await_turn(own_group());
      if (is_shallow()) {
        multiply<kTileSide / 2>(chunk, count, sums);
      } else {
        multiply<kTileSide>(chunk, count, sums);
      }
    }
    if (in_turn && successor >= 0) give_turn(successor);
    stage_result(sums);
    if (own_channel() < problem_.channels) write_out(first);
    sync_group();
  }

  // By the whole block: adds up the threads' sums in a fixed order, and stores them as this block's part.
  __device__ __forceinline__ void store_part() const {
    __syncthreads();
    auto* of_thread = reinterpret_cast<float*>(filters_);
    store_pack(of_thread + threadIdx.x * kPackSize, channel_sums_.first);
    store_pack(of_thread + (blockDim.x + threadIdx.x) * kPackSize, channel_sums_.second);
    __syncthreads();
    if (threadIdx.x >= 2 * kChannels) return;
    const int which = threadIdx.x / kChannels;
    // Threads beyond the last channel repeat it.
    const int channel = min(threadIdx.x % kChannels, problem_.channels - 1 - first_channel_);
    float total = 0;
    for (unsigned row = 0; row < blockDim.x / kLanes; ++row)
      total += of_thread[which * blockDim.x * kPackSize + row * kChannels + channel];
    problem_.partial_sums[(blockIdx.x / problem_.channel_blocks * 2 + which) * problem_.channels + first_channel_ +
                          channel] = total;
  }

 private:
  // Half a chunk holds all that is read.
  __device__ __forceinline__ bool is_shallow() const { return problem_.depth <= kTileSide / 2; }
  __device__ __forceinline__ int own_channel() const { return first_channel_ + threadIdx.x % kLanes * kPackSize; }

  __device__ __forceinline__ void load(int first, int chunk, int count) const {
    const Positions& positions = problem_.positions;
    const int log_of_pieces = is_shallow() ? 2 : 3;
    const int piece = thread_in_group() & ((1 << log_of_pieces) - 1);
    const int channel = chunk * kTileSide + piece * kPackSize;
    const int present_chunks = (problem_.depth - channel + kTileSide - 1) / kTileSide;
#pragma unroll 4
    for (int row = thread_in_group() >> log_of_pieces; row < kRows + 2 * positions.halo;
         row += kGroupThreads >> log_of_pieces) {
      const int pixel = positions.pixel_at(first - positions.halo + row);
      const T* from = problem_.source + (max(pixel, 0) * problem_.depth + channel);
      const uint32_t to = shared_address(buffer_) + swizzled(row, piece);
#pragma unroll 1
      for (int i = 0; i < count; ++i)
        copy_piece(to + i * problem_.chunk_bytes, from + i * kTileSide, pixel >= 0 && i < present_chunks);
    }
    finish_copies();
    sync_group();
  }

  template <int kInner>
  __device__ __forceinline__ void multiply(int chunk, int count, Accumulator& sums) const {
    uint32_t b = shared_address(filters_) + chunk * problem_.taps * kAcross * kTileBytes;
    pin(sums);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
#pragma unroll 1
      for (int tap = 0; tap < problem_.taps; ++tap, b += kAcross * kTileBytes) {
        const SharedOperand<false> pixels{shared_address(buffer_) + i * problem_.chunk_bytes +
                                          (tap / 3 * problem_.positions.pitch + tap % 3) * kRowBytes};
        const SharedOperand<kTransposed> filters{b};
        wgmma_fence();
        if constexpr (kAcross == 2) {
          issue_wgmma<T, kInner>(sums, pixels, filters);
        } else {
          issue_wgmma<T, kInner>(sums, filters, pixels);
        }
        wgmma_commit();
      }
    }
    wgmma_wait();
    pin(sums);
    sync_group();
  }

  // The GEMM rounds to T here, before batch norm sees it, as it would if it were stored first.
  __device__ __forceinline__ void stage_result(const Accumulator& sums) const {
    const int lane = thread_in_group() % kWarpSize;
    const int eighth = thread_in_group() / kWarpSize * 2 + lane / 8 % 2;  // of the GEMM's rows
#pragma unroll
    for (int square = 0; square < kWgmmaColumns / 16; ++square) {
      Floats<8> values;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = sums[square * 8 + i];
      const Pack<T, 8> rounded = narrow<T>(values);
      const int sixteenth = square * 2 + lane / 16;  // of its columns
      const int place = kAcross == 2 ? swizzled(square / 4 * kTileSide + eighth * 8 + lane % 8, sixteenth % 8)
                                     : swizzled(sixteenth * 8 + lane % 8, eighth);
      store_square<kAcross == 1>(shared_address(buffer_) + place, reinterpret_cast<const uint4&>(rounded));
    }
    sync_group();
  }

  __device__ __forceinline__ void write_out(int first) {
    constexpr bool kGates = kTransposed && kWithSums;
    constexpr int kInFlight = 4;
    const int lane = thread_in_group() % kLanes;
    const int channel = own_channel();
    NormPack<kPackSize> norm;
    if constexpr (kGates) norm = {problem_.epilogue.coefficients, problem_.channels, channel};
#pragma unroll 1
    for (int top = thread_in_group() / kLanes; top < kRows; top += kInFlight * kRowStep) {
      int offsets[kInFlight];
      typename DeviceBackwardEpilogue<T>::template Loaded<kPackSize> loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int pixel = problem_.positions.pixel_at(first + top + i * kRowStep);
        offsets[i] = pixel * problem_.channels + channel;
        if (kGates && offsets[i] >= 0) problem_.epilogue.load(loaded[i], {offsets[i], pixel});
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (offsets[i] < 0) continue;
        const std::byte* staged = buffer_ + swizzled(lane / 8 * kTileSide + top + i * kRowStep, lane % 8);
        Pack<T, kPackSize> values = load_pack<kPackSize>(reinterpret_cast<const T*>(staged));
        if constexpr (kGates) values = problem_.epilogue.pass(values, loaded[i], norm, channel_sums_);
        if constexpr (kWithSums && !kGates) channel_sums_.add_moments(widen(values));
        store_pack(problem_.out + offsets[i], values);
      }
    }
  }

  const Problem<T>& problem_;
  std::byte* filters_;
  std::byte* buffer_;
  int first_channel_;
  SumsPack<kPackSize> channel_sums_;
};

template <class T, int kAcross, bool kTransposed, bool kWithSums>
__global__ void __launch_bounds__(kMaxGroups* kGroupThreads)
    warpgroup_kernel([[maybe_unused]] const __grid_constant__ Problem<T> problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(kSwizzleBytes) std::byte shared[];
  Group<T, kAcross, kTransposed, kWithSums> group(problem, shared);
  group.prefetch_coefficients();
  if (!problem.has_settled_weight) await_inputs();
  group.stage_filters();
  if (problem.has_settled_weight) await_inputs();
  finish_copies();
  __syncthreads();

  // Neighbouring tiles go to different blocks, so that all blocks have about as many.
  const int parts = gridDim.x / problem.channel_blocks;
  const int tiles = (problem.positions.count + group.kRows - 1) / group.kRows;
  const int groups = blockDim.x / kGroupThreads;
  for (int i = own_group() * parts + blockIdx.x / problem.channel_blocks; i < tiles; i += groups * parts) {
    // Batch norm wrote dy in ascending order, so its end is still in L2.
    group.run_tile((kTransposed ? tiles - 1 - i : i) * group.kRows, i >= parts,
                   i + parts < tiles ? (own_group() + 1) % groups : -1);
  }
  if constexpr (kWithSums) group.store_part();
#endif
}

bool supports(const ConvTask& task) {
  const auto& [batch, rows, columns, in, out, groups] = task.geometry;
  const auto is_square = [&](int64_t filter) {
    return std::ranges::all_of(std::array{task.geometry.rows, task.geometry.columns}, [&](const ConvAxis& axis) {
      return axis.filter == filter && axis.padding == filter / 2 && axis.stride == 1 && axis.dilation == 1;
    });
  };
  // Nearly all of each GEMM would be of zeros.
  if (std::max(in, out) <= kTileSide / 2) return false;
  return has_warpgroups() && task.pass != ConvPass::kWeightGradient && is_half(task.dtype) && groups == 1 &&
         (is_square(1) || is_square(3)) && (in | out) % (is_square(1) ? kTileSide : kPackSize) == 0 &&
         std::max({in, out, columns.length}) <= 4096 &&
         batch * (rows.length + 1) * (columns.length + 1) * std::max(in, out) < int64_t{1} << 31;
}

template <class T, int kAcross>
void add_candidate(const ConvTask& example, ConvCandidates& candidates) {
  const CudaContext& context = cuda_context();
  const ConvGeometry& geometry = example.geometry;
  const bool transposed = example.pass == ConvPass::kInputGradient;
  constexpr int kChannels = tile_channels(kAcross);
  constexpr int kRows = tile_rows(kAcross);

  Layout layout{Positions(geometry), static_cast<int>(transposed ? geometry.out_channels : geometry.in_channels),
                static_cast<int>(transposed ? geometry.in_channels : geometry.out_channels),
                static_cast<int>(geometry.rows.filter * geometry.columns.filter)};
  layout.channel_blocks = static_cast<int>(ceil_div(layout.channels, kChannels));
  layout.chunks = static_cast<int>(ceil_div(layout.depth, kTileSide));
  layout.filter_bytes = layout.taps * layout.chunks * kAcross * kTileBytes;
  layout.chunk_bytes = static_cast<int>(round_up((kRows + 2 * layout.positions.halo) * kRowBytes, kSwizzleBytes));
  const int free_bytes = context.shared_memory_per_block - layout.filter_bytes;
  layout.chunks_at_once = std::clamp(free_bytes / kMaxGroups / layout.chunk_bytes, 1, std::min(layout.chunks, 4));
  layout.group_bytes = std::max(layout.chunks_at_once * layout.chunk_bytes, 2 * kTileBytes);
  const int groups = std::min(free_bytes / layout.group_bytes, kMaxGroups);
  if (round_up(layout.channels, kTileSide) % kChannels != 0 || groups < 2) return;

  auto* kernel =
      example.with_sums ? warpgroup_kernel<T, kAcross, false, true> : warpgroup_kernel<T, kAcross, false, false>;
  if (transposed)
    kernel = example.with_sums ? warpgroup_kernel<T, kAcross, true, true> : warpgroup_kernel<T, kAcross, true, false>;
  allow_shared_memory(kernel, context.shared_memory_per_block);
  const int64_t parts =
      std::clamp<int64_t>(context.sm_count / layout.channel_blocks, 1, ceil_div(layout.positions.count, kRows));
  const Grid grid{static_cast<unsigned>(parts * layout.channel_blocks), static_cast<unsigned>(groups * kGroupThreads),
                  static_cast<size_t>(layout.filter_bytes + groups * layout.group_bytes)};
  const auto run = [=](const ConvTask& task) {
    const WithSums result = task.new_result(parts);
    launch(kernel, grid,
           Problem<T>{layout, (transposed ? task.dy : task.x).template data<T>(), task.weight.data<T>(),
                      result.values.data<T>(), data_or_null<float>(result.partial_sums),
                      DeviceBackwardEpilogue<T>(task.epilogue), has_settled_weight(Cuda{}, task)});
    return result;
  };
  candidates.push_back({"Mezzo warpgroup, " + std::to_string(kChannels) + " channels", run});
}

}  // namespace

ConvCandidates warpgroup_candidates(Cuda, const ConvTask& task) {
  ConvCandidates candidates;
  if (!supports(task)) return candidates;
  with_half_type(task.dtype, [&]<class T>(T) {
    add_candidate<T, 2>(task, candidates);
    add_candidate<T, 1>(task, candidates);
  });
  return candidates;
}

}  // namespace mezzo
