// Our kernel for the forward pass and the input's gradient. A block keeps the filters of up to 64 channels in shared
// memory, and its warps stream 32 pixels at a time past them. That suits layers whose cost is memory or latency, and
// lets batch norm's work ride on the result while it is in registers.

#include <string>

#include "mezzo/ops/batch_norm/norm_packs.cuh"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/conv/gather.cuh"

namespace mezzo {
namespace {

constexpr int kMaxWarps = 12;
constexpr int kStep = 32;  // elements of a patch that a warp takes at a time
constexpr int kMostSteps = 32;  // a bit for each
constexpr int kRowsPerLane = 4;

enum class Ending : uint8_t { kStore, kMoments, kGate };

// Fewer warps leave each the registers that the widest gate needs.
constexpr int most_warps(int tiles, bool gates) { return tiles == 8 && gates ? 8 : kMaxWarps; }

// Deals out the pixels, 32 to a strip. Behind a stride of 2, a pixel of the input is reached only by the taps of its own
// parity, a quarter of them. So there a strip takes one corner from each of 32 squares of 2x2, and skips the other taps.
class Strips {
 public:
  explicit Strips(const Gather& gather)
      : by_corner_(gather.transposed && gather.rows.shift == 1 && gather.columns.shift == 1 && trial("TRY_CORNERS")),
        squares_across_(ceil_div(gather.columns.pixels, 2)),
        squares_down_(ceil_div(gather.rows.pixels, 2)) {
    const int64_t squares = gather.pixels / (gather.rows.pixels * gather.columns.pixels) *
                            ceil_div(gather.rows.pixels, 2) * ceil_div(gather.columns.pixels, 2);
    count = static_cast<int>(by_corner_ ? 4 * ceil_div(squares, kWarpSize) : ceil_div(gather.pixels, kWarpSize));
    for (int corner = 0; corner < 4; ++corner) {
      const Reach parity{0, gather.rows.in_step(corner / 2) | gather.columns.in_step(corner % 2) << 16};
      for (int k = 0; k < gather.patch_size; k += 4) {
        if (!by_corner_ || parity.has(gather.tap(k))) steps_[corner] |= 1U << k / kStep;
      }
    }
  }

  // A bit for each step that has a tap to take.
  __device__ unsigned steps_of(int strip) const { return steps_[corner_of(strip)]; }

  // This lane's. It is past the last pixel if the lane has none.
  __device__ int pixel_of(int strip, const Gather& gather) const {
    const int lane = threadIdx.x % kWarpSize;
    if (!by_corner_) return strip * kWarpSize + lane;
    int image = strip / 4 * kWarpSize + lane;
    const int column = 2 * squares_across_.split(image) + corner_of(strip) % 2;
    const int row = 2 * squares_down_.split(image) + corner_of(strip) / 2;
    if (row >= gather.rows.pixels || column >= gather.columns.pixels) return gather.pixels;
    return (image * gather.rows.pixels + row) * gather.columns.pixels + column;
  }

  int count;

 private:
  // Corners differ in cost, so they are shuffled, or a warp would get the same one every time.
  __device__ static int corner_of(int strip) { return (strip + __popc(strip / 4)) % 4; }

  bool by_corner_;
  Divisor squares_across_;
  Divisor squares_down_;
  unsigned steps_[4] = {};
};

template <class T>
struct GatherProblem {
  Gather gather;
  Strips strips;
  const T* source;
  const T* weight;
  T* out;
  float* partial_sums;
  DeviceGate<T> gate;
  int channels;
  int steps;
  int channel_blocks;
  bool has_settled_weight;
};

// Channels are dealt to mma's columns so that each lane ends up with packs of neighbours.
template <int kTiles>
struct Tiling {
  static constexpr int kChannels = kTiles * 8;
  static constexpr int kPack = kTiles == 2 ? 4 : 8;
  static constexpr int kPacks = kTiles * 2 / kPack;

  __device__ static int channel_of(int pack) { return (pack * 4 + lane_column()) * kPack; }

  // Where a weight goes in shared memory, which is [step][tile][lane][8].
  __device__ static int slot_of(int channel, int k) {
    const int tile = channel / (4 * kPack) * (kPack / 2) + channel % kPack / 2;
    const int column = channel / kPack % 4 * 2 + channel % 2;
    return (k / kStep * kTiles + tile) * 256 + column * kStep + k % kStep;
  }
};

template <class T, int P, int kTiles>
__device__ __forceinline__ void stage_filters(const GatherProblem<T>& problem, int first_channel, T* filters) {
  using Tiles = Tiling<kTiles>;
  const Gather& gather = problem.gather;
  const int count = problem.steps * kStep * Tiles::kChannels / P;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    Pack<T, P> pack{};
    if (gather.transposed) {
      const int channel = i % kTiles * P;
      const int k = i / kTiles;
      int tap = k;
      const int filter = gather.by_depth.split(tap);
      if (k < gather.patch_size && first_channel + channel < problem.channels) {
        const int taps = gather.rows.filter * gather.columns.filter;
        pack = load_pack_early<P>(problem.weight + (filter * taps + tap) * problem.channels + first_channel + channel);
      }
#pragma unroll
      for (int j = 0; j < P; ++j) filters[Tiles::slot_of(channel + j, k)] = pack[j];
    } else {
      const int channel = i / (kStep / P) % Tiles::kChannels;
      const int k = i / (kStep / P * Tiles::kChannels) * kStep + i % (kStep / P) * P;
      if (k < gather.patch_size && first_channel + channel < problem.channels) {
        pack = load_pack_early<P>(problem.weight + (first_channel + channel) * gather.patch_size + k);
      }
      store_pack(filters + Tiles::slot_of(channel, k), pack);
    }
  }
}

__device__ __forceinline__ int take_lowest_bit(unsigned& bits) {
  const int lowest = __ffs(bits) - 1;
  bits &= bits - 1;
  return lowest;
}

// The products of 32 pixels' patches with the block's filters. A lane holds pixels lane_row() + 8 * row.
template <class T, int P, int kTiles>
__device__ __forceinline__ void multiply_patches(const T* source, Reach located, unsigned steps, const uint4* filters,
                                                 const Reach* taps, float (&sums)[2][kTiles][4]) {
  constexpr int kAhead = kTiles == 8 ? 2 : 3;
  Reach pixels[kRowsPerLane];
#pragma unroll
  for (int row = 0; row < kRowsPerLane; ++row) pixels[row] = located.of_lane(lane_row() + 8 * row);

  uint32_t patches[kAhead][kRowsPerLane][4];
  unsigned to_load = steps;
  const auto load_next = [&](int slot) {
    if (to_load == 0) return;
    const int step = take_lowest_bit(to_load);
#pragma unroll
    for (int part = 0; part < 8 / P; ++part) {
      const Reach tap = taps[(step * 4 + lane_column()) * (8 / P) + part];
#pragma unroll
      for (int row = 0; row < kRowsPerLane; ++row) {
        const Words<P> words = load_tap<P>(source, pixels[row], tap);
#pragma unroll
        for (int i = 0; i < P / 2; ++i) patches[slot][row][part * P / 2 + i] = words[i];
      }
    }
  };
#pragma unroll
  for (int slot = 0; slot < kAhead; ++slot) load_next(slot);
#pragma unroll 1
  while (steps != 0) {
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) {
      if (steps == 0) break;
      const int step = take_lowest_bit(steps);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4 b = filters[(step * kTiles + tile) * kWarpSize + threadIdx.x % kWarpSize];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint32_t* upper = patches[slot][2 * half];
          const uint32_t* lower = patches[slot][2 * half + 1];
          multiply_add<T>(sums[half][tile], {upper[0], lower[0], upper[1], lower[1]}, {b.x, b.y});
          multiply_add<T>(sums[half][tile], {upper[2], lower[2], upper[3], lower[3]}, {b.z, b.w});
        }
      }
      load_next(slot);
    }
  }
}

// Adds up the lanes' sums in a fixed order, and stores them as this block's part.
template <class T, int kTiles>
__device__ __forceinline__ void store_part(const GatherProblem<T>& problem, int first_channel,
                                           const SumsPack<Tiling<kTiles>::kPack>* sums) {
  using Tiles = Tiling<kTiles>;
  __shared__ float of_warp[kMaxWarps][2][Tiles::kChannels];
#pragma unroll
  for (int i = 0; i < Tiles::kPacks * Tiles::kPack * 2; ++i) {
    const int pack = i / (2 * Tiles::kPack);
    const int element = i / 2 % Tiles::kPack;
    float value = i % 2 == 0 ? sums[pack].first[element] : sums[pack].second[element];
    for (int step = 4; step < kWarpSize; step *= 2) value += __shfl_xor_sync(kFullWarp, value, step);
    if (lane_row() == 0) of_warp[threadIdx.x / kWarpSize][i % 2][Tiles::channel_of(pack) + element] = value;
  }
  __syncthreads();
  const int which = threadIdx.x / Tiles::kChannels;
  const int channel = threadIdx.x % Tiles::kChannels;
  if (which >= 2 || first_channel + channel >= problem.channels) return;
  float total = 0;
  for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) total += of_warp[warp][which][channel];
  problem.partial_sums[(blockIdx.x / problem.channel_blocks * 2 + which) * problem.channels + first_channel + channel] =
      total;
}

// The product rounds to T before batch norm sees it, as it would if it were stored first.
template <class T, int P, int kTiles, Ending kEnding>
__global__ void __launch_bounds__(most_warps(kTiles, kEnding == Ending::kGate) * kWarpSize)
    gather_kernel(const __grid_constant__ GatherProblem<T> problem) {
  using Tiles = Tiling<kTiles>;
  constexpr int N = Tiles::kPack;
  extern __shared__ uint4 filters[];
  __shared__ __align__(16) float coefficients[kInverseDeviation * Tiles::kChannels];
  auto* taps = reinterpret_cast<Reach*>(filters + problem.steps * kTiles * kWarpSize);
  const Gather& gather = problem.gather;
  const DeviceGate<T>& gate = problem.gate;
  const int first_channel = blockIdx.x % problem.channel_blocks * Tiles::kChannels;

  for (int i = threadIdx.x; i < problem.steps * kStep / P; i += blockDim.x) taps[i] = gather.tap(i * P);
  // The filters have left L2 since the last step, and can come back while the kernel before this one still runs.
  if (const int first = (blockIdx.x * blockDim.x + threadIdx.x) * (128 / sizeof(T));
      first < problem.channels * gather.patch_size)
    prefetch_line(problem.weight + first);
  if (!problem.has_settled_weight) await_inputs();
  if constexpr (kEnding == Ending::kGate) {
    for (int i = threadIdx.x; i < kInverseDeviation * Tiles::kChannels; i += blockDim.x) {
      const int channel = min(first_channel + i % Tiles::kChannels, problem.channels - 1);
      coefficients[i] = __ldcg(gate.coefficients + i / Tiles::kChannels * problem.channels + channel);
    }
  }
  stage_filters<T, P, kTiles>(problem, first_channel, reinterpret_cast<T*>(filters));
  if (problem.has_settled_weight) await_inputs();
  __syncthreads();

  SumsPack<N> channel_sums[Tiles::kPacks];
  const int warps = blockDim.x / kWarpSize;
  const Strips& strips = problem.strips;
  const int stride = gridDim.x / problem.channel_blocks * warps;
  for (int i = blockIdx.x / problem.channel_blocks * warps + threadIdx.x / kWarpSize; i < strips.count; i += stride) {
    // Batch norm wrote dy in ascending order, so its end is still in L2.
    const int strip = gather.transposed ? strips.count - 1 - i : i;
    const int own_pixel = strips.pixel_of(strip, gather);
    if constexpr (kEnding == Ending::kGate) gate.prefetch(min(own_pixel, gather.pixels - 1) * problem.channels + first_channel);
    float sums[2][kTiles][4] = {};
    multiply_patches<T, P, kTiles>(problem.source, gather.pixel(own_pixel), strips.steps_of(strip), filters, taps, sums);
    int pixels[kRowsPerLane];
#pragma unroll
    for (int row = 0; row < kRowsPerLane; ++row) pixels[row] = __shfl_sync(kFullWarp, own_pixel, lane_row() + 8 * row);

    Pack<T, N> results[Tiles::kPacks][kRowsPerLane];
#pragma unroll
    for (int k = 0; k < Tiles::kPacks * kRowsPerLane; ++k) {
      const int pack = k / kRowsPerLane;
      const int row = k % kRowsPerLane;
      Floats<N> values;
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] = sums[row / 2][(pack * N + j) / 2][row % 2 * 2 + j % 2];
      results[pack][row] = narrow<T>(values);
    }
#pragma unroll
    for (int pack = 0; pack < Tiles::kPacks; ++pack) {
      const int channel = first_channel + Tiles::channel_of(pack);
      if (channel >= problem.channels) continue;
      const auto each_row = [&](auto work) {
#pragma unroll
        for (int row = 0; row < kRowsPerLane; ++row) {
          if (pixels[row] < gather.pixels) work(row, pixels[row] * problem.channels + channel);
        }
      };
      if constexpr (kEnding == Ending::kGate) {
        typename DeviceGate<T>::template Loaded<N> loaded[kRowsPerLane];
        each_row([&](int row, int offset) { gate.load(loaded[row], offset); });
        const NormPack<N> norm(coefficients, Tiles::kChannels, Tiles::channel_of(pack));
        each_row([&](int row, int offset) {
          store_pack(problem.out + offset, gate.pass(results[pack][row], loaded[row], norm, channel_sums[pack]));
        });
      } else {
        each_row([&](int row, int offset) {
          store_pack(problem.out + offset, results[pack][row]);
          if constexpr (kEnding == Ending::kMoments) channel_sums[pack].add_moments(widen(results[pack][row]));
        });
      }
    }
  }
  if constexpr (kEnding != Ending::kStore) store_part<T, kTiles>(problem, first_channel, channel_sums);
}

template <class T, int P, int kTiles>
auto* kernel_for(const ConvTask& task) {
  if constexpr (P == kPackSize) {
    if (task.with_sums && task.pass == ConvPass::kInputGradient) return gather_kernel<T, P, kTiles, Ending::kGate>;
  }
  return task.with_sums ? gather_kernel<T, P, kTiles, Ending::kMoments> : gather_kernel<T, P, kTiles, Ending::kStore>;
}

template <class T, int P, int kTiles>
void add_candidates(const ConvTask& example, const Gather& gather, int channels, ConvCandidates& candidates) {
  constexpr int kStaticSharedBytes = 8 << 10;
  const CudaContext& context = cuda_context();
  const int steps = static_cast<int>(ceil_div(gather.patch_size, kStep));
  const size_t shared_bytes = size_t{kStep} * steps * (kTiles * 8 * sizeof(T) + sizeof(Reach) / P);
  const int shared_limit = context.shared_memory_per_block - kStaticSharedBytes;
  if (shared_bytes > static_cast<size_t>(shared_limit)) return;
  auto* kernel = kernel_for<T, P, kTiles>(example);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit),
             "preparing a kernel");

  for (const int warps : {kMaxWarps, 8, 4}) {
    if (warps > most_warps(kTiles, example.with_sums && gather.transposed)) continue;
    int resident = 0;
    check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, warps * kWarpSize, shared_bytes),
               "preparing a kernel");
    const int channel_blocks = static_cast<int>(ceil_div(channels, kTiles * 8));
    const int64_t parts = std::clamp<int64_t>(resident * context.sm_count / channel_blocks, 1,
                                              ceil_div(Strips(gather).count, warps));
    const Grid grid{static_cast<unsigned>(parts * channel_blocks), static_cast<unsigned>(warps * kWarpSize),
                    shared_bytes};
    const auto run = [=](const ConvTask& task) {
      const WithSums result = task.new_result(parts);
      launch(kernel, grid,
             GatherProblem<T>{gather, Strips(gather), (gather.transposed ? task.dy : task.x).template data<T>(), task.weight.data<T>(),
                              result.values.data<T>(), data_or_null<float>(result.partial_sums),
                              DeviceGate<T>(task.gate), channels, steps, channel_blocks, trial("TRY_SETTLED") && has_settled_weight(Cuda{}, task)});
      return result;
    };
    candidates.push_back(
        {"Mezzo gather, " + std::to_string(kTiles * 8) + " channels, " + std::to_string(warps) + " warps", run});
  }
}

}  // namespace

ConvCandidates gather_candidates(Cuda, const ConvTask& task) {
  ConvCandidates candidates;
  if (task.pass == ConvPass::kWeightGradient || !Gather::supports(task)) return candidates;
  const Gather gather(task.geometry, task.pass == ConvPass::kInputGradient);
  // With longer patches the cost is arithmetic, where cuDNN's kernels are far ahead.
  if (gather.patch_size > kMostSteps * kStep) return candidates;
  const auto channels = static_cast<int>(gather.transposed ? task.geometry.in_channels : task.geometry.out_channels);
  for_each_tiling(task.dtype, gather.depth, channels, [&]<class T, int P, int kTiles>(T, Int<P>, Int<kTiles>) {
    add_candidates<T, P, kTiles>(task, gather, channels, candidates);
  });
  return candidates;
}

}  // namespace mezzo
