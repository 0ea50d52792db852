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
constexpr int kRowsPerLane = 4;

enum class Ending : uint8_t { kStore, kMoments, kGate };

// Fewer warps leave each the registers that the widest gate needs.
constexpr int most_warps(int tiles, bool gates) { return tiles == 8 && gates ? 8 : kMaxWarps; }

template <class T>
struct GatherProblem {
  Gather gather;
  const T* source;
  const T* weight;
  T* out;
  float* partial_sums;
  DeviceGate<T> gate;
  int channels;
  int steps;
  int channel_blocks;
  bool has_settled_weight;
  bool looks_ahead;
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

// The products of 32 pixels' patches with the block's filters. A lane holds pixels lane_row() + 8 * row.
template <class T, int P, int kTiles>
__device__ __forceinline__ void multiply_patches(const GatherProblem<T>& problem, int first_pixel, const uint4* filters,
                                                 const Reach* taps, float (&sums)[2][kTiles][4]) {
  constexpr int kAhead = kTiles == 8 ? 2 : 3;
  const Reach located = problem.gather.pixel(first_pixel + threadIdx.x % kWarpSize);
  Reach pixels[kRowsPerLane];
#pragma unroll
  for (int row = 0; row < kRowsPerLane; ++row) pixels[row] = located.of_lane(lane_row() + 8 * row);

  uint32_t patches[kAhead][kRowsPerLane][4];
  const auto load = [&](int slot, int step) {
#pragma unroll
    for (int part = 0; part < 8 / P; ++part) {
      const Reach tap = taps[(step * 4 + lane_column()) * (8 / P) + part];
#pragma unroll
      for (int row = 0; row < kRowsPerLane; ++row) {
        const Words<P> words = load_tap<P>(problem.source, pixels[row], tap);
#pragma unroll
        for (int i = 0; i < P / 2; ++i) patches[slot][row][part * P / 2 + i] = words[i];
      }
    }
  };
#pragma unroll
  for (int slot = 0; slot < kAhead; ++slot) {
    if (slot < problem.steps) load(slot, slot);
  }
#pragma unroll 1
  for (int first = 0; first < problem.steps; first += kAhead) {
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) {
      const int step = first + slot;
      if (step >= problem.steps) break;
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
      if (step + kAhead < problem.steps) load(slot, step + kAhead);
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
template <class T, int P, int kTiles, Ending kEnding, bool kEarlyGate = false>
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
  const int warps = blockDim.x / kWarpSize;
  const int strips = (gather.pixels + kWarpSize - 1) / kWarpSize;
  const int first_strip = blockIdx.x / problem.channel_blocks * warps + threadIdx.x / kWarpSize;
  const int stride = gridDim.x / problem.channel_blocks * warps;
  // Batch norm wrote dy in ascending order, so its end is still in L2.
  const auto first_pixel_of = [&](int strip) { return (gather.transposed ? strips - 1 - strip : strip) * kWarpSize; };
  const auto prefetch_gate = [&](int strip) {
    if (kEnding != Ending::kGate || strip >= strips) return;
    const int pixel = min(first_pixel_of(strip) + static_cast<int>(threadIdx.x % kWarpSize), gather.pixels - 1);
    gate.prefetch(pixel * problem.channels + first_channel);
  };
  // These have left L2 since their last use, and can come back while the kernel before this one still runs.
  if (const int first = (blockIdx.x * blockDim.x + threadIdx.x) * (128 / sizeof(T));
      first < problem.channels * gather.patch_size)
    prefetch_line(problem.weight + first);
  if (problem.looks_ahead) prefetch_gate(first_strip);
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
  for (int strip = first_strip; strip < strips; strip += stride) {
    const int first_pixel = first_pixel_of(strip);
    prefetch_gate(problem.looks_ahead ? strip + stride : strip);
    const auto each_row = [&](int pack, auto work) {
      const int channel = first_channel + Tiles::channel_of(pack);
#pragma unroll
      for (int row = 0; row < kRowsPerLane; ++row) {
        const int pixel = first_pixel + lane_row() + 8 * row;
        if (pixel < gather.pixels) work(row, pixel * problem.channels + channel);
      }
    };
    const auto has_pack = [&](int pack) { return first_channel + Tiles::channel_of(pack) < problem.channels; };
    [[maybe_unused]] typename DeviceGate<T>::template Loaded<N> loaded[kRowsPerLane];
    if constexpr (kEarlyGate) {
      if (has_pack(0)) each_row(0, [&](int row, int offset) { gate.load(loaded[row], offset); });
    }
    float sums[2][kTiles][4] = {};
    multiply_patches<T, P, kTiles>(problem, first_pixel, filters, taps, sums);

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
      if (!has_pack(pack)) continue;
      if constexpr (kEnding == Ending::kGate) {
        if constexpr (!kEarlyGate) each_row(pack, [&](int row, int offset) { gate.load(loaded[row], offset); });
        const NormPack<N> norm(coefficients, Tiles::kChannels, Tiles::channel_of(pack));
        each_row(pack, [&](int row, int offset) {
          store_pack(problem.out + offset, gate.pass(results[pack][row], loaded[row], norm, channel_sums[pack]));
        });
      } else {
        each_row(pack, [&](int row, int offset) {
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
    if (task.with_sums && task.pass == ConvPass::kInputGradient && (trial("TRY_EARLY_GATE") & kTiles)) return gather_kernel<T, P, kTiles, Ending::kGate, kTiles <= 4>;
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
                                              ceil_div(gather.pixels, warps * kWarpSize));
    const Grid grid{static_cast<unsigned>(parts * channel_blocks), static_cast<unsigned>(warps * kWarpSize),
                    shared_bytes};
    const auto run = [=](const ConvTask& task) {
      const WithSums result = task.new_result(parts);
      launch(kernel, grid,
             GatherProblem<T>{gather, (gather.transposed ? task.dy : task.x).template data<T>(), task.weight.data<T>(),
                              result.values.data<T>(), data_or_null<float>(result.partial_sums),
                              DeviceGate<T>(task.gate), channels, steps, channel_blocks, trial("TRY_SETTLED") && has_settled_weight(Cuda{}, task), trial("TRY_AHEAD") != 0});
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
  if (gather.patch_size > 1024) return candidates;
  const auto channels = static_cast<int>(gather.transposed ? task.geometry.in_channels : task.geometry.out_channels);
  for_each_tiling(task.dtype, gather.depth, channels, [&]<class T, int P, int kTiles>(T, Int<P>, Int<kTiles>) {
    add_candidates<T, P, kTiles>(task, gather, channels, candidates);
  });
  return candidates;
}

}  // namespace mezzo
