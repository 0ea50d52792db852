// Our kernel for the forward pass and the dgrad. A block keeps the filters of up to 64 channels in shared
// memory, and its warps stream 32 pixels at a time past them. That suits layers whose cost is memory or latency.

#include <string>

#include "mezzo/ops/conv/sm80/warp_epilogue.cuh"

namespace mezzo {
namespace {

constexpr int kStep = 32;  // elements of a patch that a warp takes at a time
constexpr int kMostSteps = 32;

// Fewer warps leave each the registers that the widest backward epilogue needs.
constexpr int most_warps(int tiles, bool gates) { return tiles == 8 && gates ? 8 : kMaxGatherWarps; }

// Behind a stride of 2, a pixel of the input is reached only by the taps of its own parity, a quarter of them. So there
// a warp tile takes one corner from each of 32 squares of 2x2, and skips the other taps.
class Corners {
 public:
  static bool suit(const Gather& gather) {
    return gather.transposed && gather.rows.shift == 1 && gather.columns.shift == 1;
  }

  explicit Corners(const Gather& gather)
      : squares_across_(ceil_div(gather.columns.pixels, 2)), squares_down_(ceil_div(gather.rows.pixels, 2)) {
    if (!suit(gather)) return;
    const int64_t images = gather.pixels / (gather.rows.pixels * gather.columns.pixels);
    warp_tiles = 4 * static_cast<int>(ceil_div(
                         images * ceil_div(gather.rows.pixels, 2) * ceil_div(gather.columns.pixels, 2), kWarpSize));
    for (int corner = 0; corner < 4; ++corner) {
      const Reach parity{0, gather.rows.in_step(corner / 2) | gather.columns.in_step(corner % 2) << 16};
      for (int step = 0; step * kStep < gather.patch_size; ++step) {
        bool has_tap = false;
        for (int k = 0; k < kStep; k += kPackSize) has_tap |= parity.has(gather.tap(step * kStep + k));
        if (has_tap) steps[corner][step_count[corner]++] = step;
      }
    }
  }

  // Corners differ in cost, so they are shuffled, or a warp would get the same one every time.
  __device__ static int of_warp_tile(int warp_tile) { return (warp_tile + __popc(warp_tile / 4)) % 4; }

  // This lane's. It is past the last pixel if the lane has none.
  __device__ int pixel_of(int warp_tile, const Gather& gather) const {
    int image = warp_tile / 4 * kWarpSize + threadIdx.x % kWarpSize;
    const int column = 2 * squares_across_.split(image) + of_warp_tile(warp_tile) % 2;
    const int row = 2 * squares_down_.split(image) + of_warp_tile(warp_tile) / 2;
    if (row >= gather.rows.pixels || column >= gather.columns.pixels) return gather.pixels;
    return (image * gather.rows.pixels + row) * gather.columns.pixels + column;
  }

  int warp_tiles = 0;
  int step_count[4] = {};
  uint8_t steps[4][kMostSteps] = {};

 private:
  Divisor squares_across_;
  Divisor squares_down_;
};

template <class T>
struct GatherProblem {
  Gather gather;
  const T* source;
  const T* weight;
  WarpTileResult<T> result;
  int steps;
  int warp_tiles;
  bool has_settled_weight;
  Corners corners;
};

// Where a weight goes in shared memory, which is [step][tile][lane][8].
template <int kTiles>
__device__ __forceinline__ int slot_of(int channel, int k) {
  using Tiles = Tiling<kTiles>;
  return (k / kStep * kTiles + Tiles::tile_of(channel)) * 256 + Tiles::column_of(channel) * kStep + k % kStep;
}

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
      if (k < gather.patch_size && first_channel + channel < problem.result.channels) {
        const int taps = gather.rows.filter * gather.columns.filter;
        pack = load_pack_early<P>(problem.weight + (filter * taps + tap) * problem.result.channels + first_channel +
                                  channel);
      }
#pragma unroll
      for (int j = 0; j < P; ++j) filters[slot_of<kTiles>(channel + j, k)] = pack[j];
    } else {
      const int channel = i / (kStep / P) % Tiles::kChannels;
      const int k = i / (kStep / P * Tiles::kChannels) * kStep + i % (kStep / P) * P;
      if (k < gather.patch_size && first_channel + channel < problem.result.channels) {
        pack = load_pack_early<P>(problem.weight + (first_channel + channel) * gather.patch_size + k);
      }
      store_pack(filters + slot_of<kTiles>(channel, k), pack);
    }
  }
}

// The products of a warp tile's patches with the block's filters, over step_at(0) to step_at(count - 1).
template <class T, int P, int kTiles, class StepAt>
__device__ __forceinline__ void multiply_patches(const T* source, Reach located, int count, StepAt step_at,
                                                 const uint4* filters, const Reach* taps, float (&sums)[2][kTiles][4]) {
  constexpr int kAhead = kTiles == 8 ? 2 : 3;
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
        const Words<P> words = load_tap<P>(source, pixels[row], tap);
#pragma unroll
        for (int i = 0; i < P / 2; ++i) patches[slot][row][part * P / 2 + i] = words[i];
      }
    }
  };
#pragma unroll
  for (int slot = 0; slot < kAhead; ++slot) {
    if (slot < count) load(slot, step_at(slot));
  }
#pragma unroll 1
  for (int first = 0; first < count; first += kAhead) {
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) {
      if (first + slot >= count) break;
      const int step = step_at(first + slot);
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
      if (first + slot + kAhead < count) load(slot, step_at(first + slot + kAhead));
    }
  }
}

template <class T, int P, int kTiles, EpilogueKind kEpilogue, bool kByCorner>
__global__ void __launch_bounds__(most_warps(kTiles, kEpilogue == EpilogueKind::kGate) * kWarpSize)
    gather_kernel(const __grid_constant__ GatherProblem<T> problem) {
  extern __shared__ uint4 filters[];
  auto* taps = reinterpret_cast<Reach*>(filters + problem.steps * kTiles * kWarpSize);
  const Gather& gather = problem.gather;
  const WarpTileResult<T>& result = problem.result;
  using End = WarpEpilogue<T, kTiles, kEpilogue>;
  End epilogue(result);

  for (int i = threadIdx.x; i < problem.steps * kStep / P; i += blockDim.x) taps[i] = gather.tap(i * P);
  // The filters have left L2 since the last step, and can come back while the kernel before this one still runs.
  if (const int first = (blockIdx.x * blockDim.x + threadIdx.x) * (128 / sizeof(T));
      first < result.channels * gather.patch_size)
    prefetch_line(problem.weight + first);
  if (!problem.has_settled_weight) await_inputs();
  epilogue.stage_coefficients();
  stage_filters<T, P, kTiles>(problem, epilogue.first_channel, reinterpret_cast<T*>(filters));
  if (problem.has_settled_weight) await_inputs();
  __syncthreads();

  const int warps = blockDim.x / kWarpSize;
  for (int i = result.part() * warps + threadIdx.x / kWarpSize; i < problem.warp_tiles; i += result.parts() * warps) {
    // Batch norm wrote dy in ascending order, so its end is still in L2.
    const int warp_tile = gather.transposed ? problem.warp_tiles - 1 - i : i;
    const int own_pixel =
        kByCorner ? problem.corners.pixel_of(warp_tile, gather) : warp_tile * kWarpSize + threadIdx.x % kWarpSize;
    if constexpr (kEpilogue == EpilogueKind::kGate) {
      const int pixel = min(own_pixel, gather.pixels - 1);
      result.epilogue.prefetch(pixel * result.channels + epilogue.first_channel, pixel);
    }
    const int corner = Corners::of_warp_tile(warp_tile);
    typename End::Sums sums = {};
    multiply_patches<T, P, kTiles>(
        problem.source, gather.pixel(own_pixel), kByCorner ? problem.corners.step_count[corner] : problem.steps,
        [&](int index) { return kByCorner ? problem.corners.steps[corner][index] : index; }, filters, taps, sums);

    typename End::Rows rows;
    if constexpr (kByCorner) {
      share_rows(own_pixel, rows);
    } else {
#pragma unroll
      for (int row = 0; row < kRowsPerLane; ++row) rows[row] = warp_tile * kWarpSize + lane_row() + 8 * row;
    }
#pragma unroll
    for (int pack = 0; pack < Tiling<kTiles>::kPacks; ++pack) {
      typename End::GateInputs gate_inputs;
      epilogue.load_gate(pack, rows, gate_inputs);
      epilogue.store(pack, rows, sums, gate_inputs);
    }
  }
  epilogue.store_sums();
}

template <class T, int P, int kTiles>
auto* kernel_for(const ConvTask& task, bool by_corner) {
  return with_epilogue_of(task, [&](auto kind) {
    // Only the dgrad has backward epilogues and corners, and it reads whole packs.
    if constexpr (P == kPackSize && kind != EpilogueKind::kMoments) {
      return by_corner ? gather_kernel<T, P, kTiles, kind, true> : gather_kernel<T, P, kTiles, kind, false>;
    } else {
      constexpr EpilogueKind kForwardEpilogue =
          kind == EpilogueKind::kStore ? EpilogueKind::kStore : EpilogueKind::kMoments;
      return gather_kernel<T, P, kTiles, kForwardEpilogue, false>;
    }
  });
}

template <class T, int P, int kTiles>
void add_candidates(const ConvTask& example, const Gather& gather, int channels, ConvCandidates& candidates) {
  constexpr int kStaticSharedBytes = 8 << 10;
  const CudaContext& context = cuda_context();
  const int steps = static_cast<int>(ceil_div(gather.patch_size, kStep));
  const size_t shared_bytes = size_t{kStep} * steps * (kTiles * 8 * sizeof(T) + sizeof(Reach) / P);
  const int shared_limit = context.shared_memory_per_block - kStaticSharedBytes;
  if (shared_bytes > static_cast<size_t>(shared_limit)) return;
  const Corners corners(gather);
  const int warp_tiles =
      Corners::suit(gather) ? corners.warp_tiles : static_cast<int>(ceil_div(gather.pixels, kWarpSize));
  auto* kernel = kernel_for<T, P, kTiles>(example, Corners::suit(gather));
  allow_shared_memory(kernel, shared_limit);

  for (const int warps : {kMaxGatherWarps, 8, 4}) {
    if (warps > most_warps(kTiles, example.with_sums && gather.transposed)) continue;
    const int resident = blocks_per_sm_of(kernel, warps * kWarpSize, shared_bytes);
    const int channel_blocks = static_cast<int>(ceil_div(channels, kTiles * 8));
    const int64_t parts =
        std::clamp<int64_t>(resident * context.sm_count / channel_blocks, 1, ceil_div(warp_tiles, warps));
    const Grid grid{static_cast<unsigned>(parts * channel_blocks), static_cast<unsigned>(warps * kWarpSize),
                    shared_bytes};
    const auto run = [=](const ConvTask& task) {
      const WithSums result = task.new_result(parts);
      launch(kernel, grid,
             GatherProblem<T>{gather, (gather.transposed ? task.dy : task.x).template data<T>(), task.weight.data<T>(),
                              WarpTileResult<T>(task, result, channel_blocks), steps, warp_tiles,
                              has_settled_weight(Cuda{}, task), corners});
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
