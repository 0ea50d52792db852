// Our kernel for 1x1 and 3x3 filters at stride 1 on compute capability 9.0: the forward pass and the input's gradient.
// A block keeps the filters of 64 or 128 channels in shared memory. Its groups of four warps each take tile after tile
// of pixels on their own, so that one's loads hide behind another's products. A tile is loaded once, with its halo, and
// the nine taps read it at nine offsets. Batch norm's work is done on the way out.

#include <string>

#include "mezzo/ops/batch_norm/norm_packs.cuh"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/conv/positions.cuh"
#include "mezzo/ops/conv/warpgroup.cuh"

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
  int chunks_at_once;
  int group_bytes;
  bool prefetch;
};

template <class T>
struct Problem : Layout {
  const T* source;
  const T* weight;
  T* out;
  float* partial_sums;
  DeviceGate<T> gate;
};

// A tile is two 64x64 products, side by side (`across` is 2) or one above the other.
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
        buffer_(shared + problem.filter_bytes + threadIdx.x / kGroupThreads * problem.group_bytes),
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
      const int offset = kTransposed ? ((inner + row) * problem_.taps + problem_.taps - 1 - tap) * problem_.channels + channel
                                     : ((channel + row) * problem_.taps + tap) * problem_.depth + inner;
      copy_piece(shared_address(filters_) + swizzled(i / 8, piece), problem_.weight + offset + piece * kPackSize, true);
    }
  }

  __device__ __forceinline__ void run_tile(int first) {
    if (kTransposed && kWithSums && problem_.prefetch) prefetch_gate(first);
    TileSums sums[2] = {};
    const int chunks = problem_.depth / kTileSide;
    for (int chunk = 0; chunk < chunks; chunk += problem_.chunks_at_once) {
      const int count = min(problem_.chunks_at_once, chunks - chunk);
      load(first, chunk, count);
      multiply(chunk, count, sums);
    }
    stage_result(sums);
    write_out(first);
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
    const int channel = threadIdx.x % kChannels;
    float total = 0;
    for (unsigned row = 0; row < blockDim.x / kLanes; ++row) total += of_thread[which * blockDim.x * kPackSize + row * kChannels + channel];
    problem_.partial_sums[(blockIdx.x / problem_.channel_blocks * 2 + which) * problem_.channels + first_channel_ + channel] = total;
  }

 private:
  __device__ static int thread() { return threadIdx.x % kGroupThreads; }

  __device__ __forceinline__ void prefetch_gate(int first) const {
    const int pixel = problem_.positions.pixel_at(first + thread() / kAcross);
    if (pixel >= 0) problem_.gate.prefetch(pixel * problem_.channels + first_channel_ + thread() % kAcross * kTileSide);
  }

  __device__ __forceinline__ void load(int first, int chunk, int count) const {
    const Positions& positions = problem_.positions;
    const int piece = thread() % 8;
#pragma unroll 4
    for (int row = thread() / 8; row < kRows + 2 * positions.halo; row += kGroupThreads / 8) {
      const int pixel = positions.pixel_at(first - positions.halo + row);
      const T* from = problem_.source + (max(pixel, 0) * problem_.depth + chunk * kTileSide + piece * kPackSize);
      const uint32_t to = shared_address(buffer_) + swizzled(row, piece);
#pragma unroll 1
      for (int i = 0; i < count; ++i) copy_piece(to + i * problem_.chunk_bytes, from + i * kTileSide, pixel >= 0);
    }
    finish_copies();
    sync_group();
  }

  __device__ __forceinline__ void multiply(int chunk, int count, TileSums (&sums)[2]) const {
    uint32_t b = shared_address(filters_) + chunk * problem_.taps * kAcross * kTileBytes;
    pin(sums);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
#pragma unroll 1
      for (int tap = 0; tap < problem_.taps; ++tap, b += kAcross * kTileBytes) {
        const uint32_t a = shared_address(buffer_) + i * problem_.chunk_bytes + (tap / 3 * problem_.positions.pitch + tap % 3) * kRowBytes;
        begin_products();
#pragma unroll
        for (int k = 0; k < kTileSide; k += 16) {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            start_product<T, kTransposed>(sums[half], a + (kAcross == 1 ? half * kTileBytes : 0) + k * 2,
                                          b + (kAcross == 2 ? half * kTileBytes : 0) + k * (kTransposed ? kRowBytes : 2));
          }
        }
        end_products();
      }
    }
    finish_products();
    pin(sums);
    sync_group();
  }

  // The product rounds to T here, before batch norm sees it, as it would if it were stored first.
  __device__ __forceinline__ void stage_result(const TileSums (&sums)[2]) const {
    const int row = thread() / kWarpSize * 16 + thread() % kWarpSize / 4;
#pragma unroll
    for (int i = 0; i < 64; i += 2) {
      std::byte* to = buffer_ + swizzled(i / 32 * kTileSide + i / 2 % 2 * 8 + row, i % 32 / 4) + thread() % 4 * 4;
      store_pack(reinterpret_cast<T*>(to), narrow<T>(Floats<2>{sums[i / 32][i % 32], sums[i / 32][i % 32 + 1]}));
    }
    sync_group();
  }

  __device__ __forceinline__ void write_out(int first) {
    constexpr bool kGates = kTransposed && kWithSums;
    constexpr int kInFlight = 4;
    const int lane = thread() % kLanes;
    const int channel = first_channel_ + lane * kPackSize;
    NormPack<kPackSize> norm;
    if constexpr (kGates) norm = {problem_.gate.coefficients, problem_.channels, channel};
#pragma unroll 1
    for (int top = thread() / kLanes; top < kRows; top += kInFlight * kRowStep) {
      int offsets[kInFlight];
      typename DeviceGate<T>::template Loaded<kPackSize> loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        offsets[i] = problem_.positions.pixel_at(first + top + i * kRowStep) * problem_.channels + channel;
        if (kGates && offsets[i] >= 0) problem_.gate.load(loaded[i], offsets[i]);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (offsets[i] < 0) continue;
        const std::byte* staged = buffer_ + swizzled(lane / 8 * kTileSide + top + i * kRowStep, lane % 8);
        Pack<T, kPackSize> values = load_pack<kPackSize>(reinterpret_cast<const T*>(staged));
        if constexpr (kGates) values = problem_.gate.pass(values, loaded[i], norm, channel_sums_);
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
__global__ void __launch_bounds__(kMaxGroups* kGroupThreads) warpgroup_kernel([[maybe_unused]] const __grid_constant__ Problem<T> problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(kSwizzleBytes) std::byte shared[];
  Group<T, kAcross, kTransposed, kWithSums> group(problem, shared);
  await_inputs();
  group.stage_filters();
  finish_copies();
  __syncthreads();

  // Neighbouring tiles go to different blocks, so that all blocks have about as many.
  const int parts = gridDim.x / problem.channel_blocks;
  const int tiles = (problem.positions.count + group.kRows - 1) / group.kRows;
  const int own = __shfl_sync(kFullWarp, threadIdx.x / kGroupThreads, 0);
  for (int i = own * parts + blockIdx.x / problem.channel_blocks; i < tiles; i += blockDim.x / kGroupThreads * parts) {
    // Batch norm wrote dy in ascending order, so its end is still in L2.
    group.run_tile((kTransposed ? tiles - 1 - i : i) * group.kRows);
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
  return cuda_context().capability == 90 && std::ranges::count(std::array{__CUDA_ARCH_LIST__}, 900) > 0 &&
         task.pass != ConvPass::kWeightGradient && is_half(task.dtype) && groups == 1 && (is_square(1) || is_square(3)) &&
         in % kTileSide == 0 && out % kTileSide == 0 && std::max({in, out, columns.length}) <= 4096 &&
         batch * (rows.length + 1) * (columns.length + 1) * std::max(in, out) < int64_t{1} << 31;
}

template <class T, int kAcross>
void add_candidate(const ConvTask& example, bool prefetch, ConvCandidates& candidates) {
  const CudaContext& context = cuda_context();
  const ConvGeometry& geometry = example.geometry;
  const bool transposed = example.pass == ConvPass::kInputGradient;
  constexpr int kChannels = tile_channels(kAcross);
  constexpr int kRows = tile_rows(kAcross);

  Layout layout{Positions(geometry), static_cast<int>(transposed ? geometry.out_channels : geometry.in_channels),
                static_cast<int>(transposed ? geometry.in_channels : geometry.out_channels),
                static_cast<int>(geometry.rows.filter * geometry.columns.filter)};
  layout.prefetch = prefetch;
  layout.channel_blocks = layout.channels / kChannels;
  layout.filter_bytes = layout.taps * layout.depth * kChannels * static_cast<int>(sizeof(T));
  layout.chunk_bytes = static_cast<int>(round_up((kRows + 2 * layout.positions.halo) * kRowBytes, kSwizzleBytes));
  const int free_bytes = context.shared_memory_per_block - layout.filter_bytes;
  layout.chunks_at_once = std::clamp(free_bytes / kMaxGroups / layout.chunk_bytes, 1, std::min(layout.depth / kTileSide, 4));
  layout.group_bytes = std::max(layout.chunks_at_once * layout.chunk_bytes, 2 * kTileBytes);
  const int groups = std::min(free_bytes / layout.group_bytes, kMaxGroups);
  if (layout.channels % kChannels != 0 || groups < 2) return;

  auto* kernel = example.with_sums ? warpgroup_kernel<T, kAcross, false, true> : warpgroup_kernel<T, kAcross, false, false>;
  if (transposed) kernel = example.with_sums ? warpgroup_kernel<T, kAcross, true, true> : warpgroup_kernel<T, kAcross, true, false>;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, context.shared_memory_per_block), "preparing a kernel");
  const int64_t parts = std::clamp<int64_t>(context.sm_count / layout.channel_blocks, 1, ceil_div(layout.positions.count, kRows));
  const Grid grid{static_cast<unsigned>(parts * layout.channel_blocks), static_cast<unsigned>(groups * kGroupThreads),
                  static_cast<size_t>(layout.filter_bytes + groups * layout.group_bytes)};
  const auto run = [=](const ConvTask& task) {
    const WithSums result = task.new_result(parts);
    launch(kernel, grid,
           Problem<T>{layout, (transposed ? task.dy : task.x).template data<T>(), task.weight.data<T>(), result.values.data<T>(),
                      data_or_null<float>(result.partial_sums), DeviceGate<T>(task.gate)});
    return result;
  };
  candidates.push_back({"Mezzo warpgroup, " + std::to_string(kChannels) + " channels" + (prefetch ? ", prefetching" : ""), run});
}

}  // namespace

ConvCandidates warpgroup_candidates(Cuda, const ConvTask& task) {
  ConvCandidates candidates;
  if (!supports(task)) return candidates;
  with_half_type(task.dtype, [&]<class T>(T) {
    for (const bool prefetch : {false, true}) {
      if (prefetch && !task.gate.x.defined()) break;
      add_candidate<T, 2>(task, prefetch, candidates);
      add_candidate<T, 1>(task, prefetch, candidates);
    }
  });
  return candidates;
}

}  // namespace mezzo
