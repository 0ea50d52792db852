// Our kernel for the forward pass and the dgrad of 3x3 filters at stride 1, over 16 channels. A block brings
// halo tiles of pixels into shared memory, where all nine taps read them, and the filters stay in registers. Deeper
// ones would not fit there, and then gain nothing over gather_cuda.cu.

#include <cuda_pipeline.h>

#include <string>

#include "mezzo/ops/conv/positions.cuh"
#include "mezzo/ops/conv/sm80/halo_tile.cuh"
#include "mezzo/ops/conv/sm80/warp_epilogue.cuh"

namespace mezzo {
namespace {

// A block reads this many channels, and writes as many.
constexpr int kHaloDepth = 16;
constexpr int kHaloPacks = kHaloDepth / kPackSize;
constexpr int kHaloTilesInFlight = 3;

// A halo tile has a warp tile for each warp, and a halo at both ends. Each pack of channels has a plane of its own in
// it, so that eight positions in a row lie together wherever they start.
template <class T>
struct HaloTileGemm {
  Positions positions;
  const T* source;
  const T* weight;
  WarpTileResult<T> result;
  int plane_length;
  bool transposed;
  bool has_settled_weight;
};

// As mma wants them: [tap][lane][tile][4].
template <class T>
__device__ __forceinline__ void stage_halo_filters(const HaloTileGemm<T>& problem, int first_channel, T* filters) {
  using Tiles = Tiling<kHaloPacks>;
  const auto place = [&](int channel, int tap, int k) -> T& {
    const int lane = Tiles::column_of(channel) * 4 + k % 8 / 2;
    return filters[(tap * kWarpSize + lane) * 8 + Tiles::tile_of(channel) * 4 + k / 8 * 2 + k % 2];
  };
  const int channels = problem.result.channels;
#pragma unroll 2
  for (int i = threadIdx.x; i < kHaloTaps * kHaloDepth * kHaloPacks; i += blockDim.x) {
    const int inner = i % kHaloPacks * kPackSize;
    const int tap = i / kHaloPacks % kHaloTaps;
    const int outer = i / kHaloPacks / kHaloTaps;
    const T* from = problem.transposed ? problem.weight + (outer * kHaloTaps + tap) * channels + first_channel + inner
                                       : problem.weight + first_channel * kHaloTaps * kHaloDepth + i * kPackSize;
    Pack<T, kPackSize> pack{};
    if (first_channel + (problem.transposed ? inner : outer) < channels) pack = load_pack_early<kPackSize>(from);
    if (problem.transposed) {
#pragma unroll
      for (int j = 0; j < kPackSize; ++j) place(inner + j, kHaloTaps - 1 - tap, outer) = pack[j];
    } else {
#pragma unroll
      for (int j = 0; j < kPackSize; j += 2)
        store_pack(&place(outer, tap, inner + j), Pack<T, 2>{pack[j], pack[j + 1]});
    }
  }
}

template <class T, EpilogueKind kEpilogue>
__global__ void __launch_bounds__(kMaxGatherWarps* kWarpSize)
    halo_tile_kernel(const __grid_constant__ HaloTileGemm<T> problem) {
  __shared__ uint4 staged_filters[kHaloTaps][kWarpSize];
  extern __shared__ uint4 planes[];
  const Positions& positions = problem.positions;
  const int lane = threadIdx.x % kWarpSize;
  const int halo_tile_length = blockDim.x;
  const int stride = problem.result.parts() * halo_tile_length;
  const auto plane_in = [&](int slot, int pack) { return planes + (slot * kHaloPacks + pack) * problem.plane_length; };
  const auto start_loading = [&](int slot, int first) {
    const int pack = threadIdx.x % kHaloPacks;
    const int rows = first < positions.count ? halo_tile_length + 2 * positions.halo : 0;
    for (int row = threadIdx.x / kHaloPacks; row < rows; row += blockDim.x / kHaloPacks) {
      copy_pixel(plane_in(slot, pack) + row, problem.source + pack * kPackSize,
                 positions.pixel_at(first - positions.halo + row), kHaloDepth);
    }
    __pipeline_commit();
  };

  using End = WarpEpilogue<T, kHaloPacks, kEpilogue>;
  End epilogue(problem.result);
  if (!problem.has_settled_weight) await_inputs();
  epilogue.stage_coefficients();
  stage_halo_filters(problem, epilogue.first_channel, reinterpret_cast<T*>(staged_filters));
  if (problem.has_settled_weight) await_inputs();

  int first = problem.result.part() * halo_tile_length;
#pragma unroll 1
  for (int slot = 0; slot < kHaloTilesInFlight - 1; ++slot) start_loading(slot, first + slot * stride);
  __syncthreads();
  uint4 filters[kHaloTaps];
#pragma unroll
  for (int tap = 0; tap < kHaloTaps; ++tap) filters[tap] = staged_filters[tap][lane];

  for (int slot = 0; first < positions.count; first += stride, slot = (slot + 1) % kHaloTilesInFlight) {
    typename End::Rows rows;
    share_rows(positions.pixel_at(first + threadIdx.x), rows);
    typename End::GateInputs gate_inputs;
    epilogue.load_gate(0, rows, gate_inputs);
    __pipeline_wait_prior(kHaloTilesInFlight - 2);
    __syncthreads();
    start_loading((slot + kHaloTilesInFlight - 1) % kHaloTilesInFlight, first + (kHaloTilesInFlight - 1) * stride);

    const uint4* own = plane_in(slot, lane / 16) + (threadIdx.x - lane) + lane % 16;
    typename End::Sums sums = {};
#pragma unroll
    for (int i = 0; i < 2 * kHaloTaps; ++i) {
      const int tap = i / 2;
      const int half = i % 2;
      const uint4 pixels = load_squares<false>(own + tap / 3 * positions.pitch + tap % 3 + half * 16);
      multiply_add<T>(sums[half][0], pixels, {filters[tap].x, filters[tap].y});
      multiply_add<T>(sums[half][1], pixels, {filters[tap].z, filters[tap].w});
    }
    epilogue.store(0, rows, sums, gate_inputs);
  }
  epilogue.store_sums();
}

template <class T>
ConvCandidate halo_tile_candidate(const ConvTask& example, int blocks_per_sm, int most_warps) {
  const bool transposed = example.pass == ConvPass::kInputGradient;
  const Positions positions(example.geometry);
  const int64_t channels = transposed ? example.geometry.in_channels : example.geometry.out_channels;
  const auto channel_blocks = static_cast<int>(ceil_div(channels, kHaloDepth));
  const int64_t most_parts = std::max(blocks_per_sm * cuda_context().sm_count / channel_blocks, 1);
  // All of a block's halo tiles are then about full.
  const int64_t warp_tiles = ceil_div(positions.count, most_parts * kWarpSize);
  const auto threads = static_cast<unsigned>(ceil_div(warp_tiles, ceil_div(warp_tiles, most_warps)) * kWarpSize);
  const int64_t parts = std::min(most_parts, ceil_div(positions.count, threads));
  // The planes start in different banks.
  const auto plane_length = static_cast<int>(round_up(threads + 2 * positions.halo, 8)) + 8 / kHaloPacks;
  // Launched while the kernel before it drains, it could get two blocks on one SM and none on another. So each asks for
  // over half of the shared memory. In backward they are too large for that, and the side branch needs the room.
  const size_t half_of_sm = cuda_context().shared_memory_per_block / 2 + 1024;
  const bool keeps_apart = blocks_per_sm == 1 && !transposed && cuda_context().capability >= 90;
  const Grid grid{
      static_cast<unsigned>(parts * channel_blocks), threads,
      std::max(sizeof(uint4) * kHaloTilesInFlight * kHaloPacks * plane_length, keeps_apart ? half_of_sm : 0)};
  auto* kernel = with_epilogue_of(example, [](auto kind) { return halo_tile_kernel<T, kind>; });
  // Enough for the longest rows, and within every GPU's means.
  constexpr size_t kMostSharedBytes = 88 << 10;
  allow_shared_memory(kernel, std::max(kMostSharedBytes, half_of_sm));
  return {"Mezzo halo tiles, " + std::to_string(blocks_per_sm) + " blocks per SM", [=](const ConvTask& task) {
            const WithSums result = task.new_result(parts);
            launch(kernel, grid,
                   HaloTileGemm<T>{positions, (transposed ? task.dy : task.x).template data<T>(), task.weight.data<T>(),
                                   WarpTileResult<T>(task, result, channel_blocks), plane_length, transposed,
                                   has_settled_weight(Cuda{}, task)});
            return result;
          }};
}

}  // namespace

ConvCandidates halo_tile_candidates(Cuda, const ConvTask& task) {
  const ConvGeometry& geometry = task.geometry;
  const int64_t depth = task.pass == ConvPass::kForward ? geometry.in_channels : geometry.out_channels;
  if (task.pass == ConvPass::kWeightGradient || !fits_halo_tiles(task) || geometry.rows.stride != 1 ||
      depth != kHaloDepth)
    return {};
  ConvCandidates candidates;
  with_half_type(task.dtype, [&]<class T>(T) {
    candidates = {halo_tile_candidate<T>(task, 1, kMaxGatherWarps), halo_tile_candidate<T>(task, 2, 8)};
  });
  return candidates;
}

}  // namespace mezzo
