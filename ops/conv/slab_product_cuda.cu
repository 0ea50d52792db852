// Our kernel for the forward pass and the input's gradient of 3x3 filters at stride 1, over 16 channels. A block brings
// slabs of pixels into shared memory, where all nine taps read them, and the filters stay in registers. Deeper ones
// would not fit there, and then gain nothing over gather_cuda.cu.

#include <cuda_pipeline.h>

#include <string>

#include "mezzo/ops/conv/positions.cuh"
#include "mezzo/ops/conv/slabs.cuh"
#include "mezzo/ops/conv/strip_ending.cuh"

namespace mezzo {
namespace {

// A block reads this many channels, and writes as many.
constexpr int kSlabDepth = 16;
constexpr int kSlabPacks = kSlabDepth / kPackSize;
constexpr int kSlabsInFlight = 3;

// A slab has a strip for each warp, and a halo at both ends. Each pack of channels has a plane of its own in it, so
// that eight positions in a row lie together wherever they start.
template <class T>
struct SlabProduct {
  Positions positions;
  const T* source;
  const T* weight;
  StripResult<T> result;
  int plane_length;
  bool transposed;
  bool has_settled_weight;
};

// As mma wants them: [tap][lane][tile][4].
template <class T>
__device__ __forceinline__ void stage_slab_filters(const SlabProduct<T>& problem, int first_channel, T* filters) {
  using Tiles = Tiling<kSlabPacks>;
  const auto place = [&](int channel, int tap, int k) -> T& {
    const int lane = Tiles::column_of(channel) * 4 + k % 8 / 2;
    return filters[(tap * kWarpSize + lane) * 8 + Tiles::tile_of(channel) * 4 + k / 8 * 2 + k % 2];
  };
  const int channels = problem.result.channels;
#pragma unroll 2
  for (int i = threadIdx.x; i < kSlabTaps * kSlabDepth * kSlabPacks; i += blockDim.x) {
    const int inner = i % kSlabPacks * kPackSize;
    const int tap = i / kSlabPacks % kSlabTaps;
    const int outer = i / kSlabPacks / kSlabTaps;
    const T* from = problem.transposed ? problem.weight + (outer * kSlabTaps + tap) * channels + first_channel + inner
                                       : problem.weight + first_channel * kSlabTaps * kSlabDepth + i * kPackSize;
    Pack<T, kPackSize> pack{};
    if (first_channel + (problem.transposed ? inner : outer) < channels) pack = load_pack_early<kPackSize>(from);
    if (problem.transposed) {
#pragma unroll
      for (int j = 0; j < kPackSize; ++j) place(inner + j, kSlabTaps - 1 - tap, outer) = pack[j];
    } else {
#pragma unroll
      for (int j = 0; j < kPackSize; j += 2)
        store_pack(&place(outer, tap, inner + j), Pack<T, 2>{pack[j], pack[j + 1]});
    }
  }
}

template <class T, Ending kEnding>
__global__ void __launch_bounds__(kMaxStripWarps* kWarpSize)
    slab_product_kernel(const __grid_constant__ SlabProduct<T> problem) {
  __shared__ uint4 staged_filters[kSlabTaps][kWarpSize];
  extern __shared__ uint4 planes[];
  const Positions& positions = problem.positions;
  const int lane = threadIdx.x % kWarpSize;
  const int slab_length = blockDim.x;
  const int stride = problem.result.parts() * slab_length;
  const auto plane_in = [&](int slot, int pack) { return planes + (slot * kSlabPacks + pack) * problem.plane_length; };
  const auto start_loading = [&](int slot, int first) {
    const int pack = threadIdx.x % kSlabPacks;
    const int rows = first < positions.count ? slab_length + 2 * positions.halo : 0;
    for (int row = threadIdx.x / kSlabPacks; row < rows; row += blockDim.x / kSlabPacks) {
      copy_pixel(plane_in(slot, pack) + row, problem.source + pack * kPackSize,
                 positions.pixel_at(first - positions.halo + row), kSlabDepth);
    }
    __pipeline_commit();
  };

  using End = StripEnding<T, kSlabPacks, kEnding>;
  End ending(problem.result);
  if (!problem.has_settled_weight) await_inputs();
  ending.stage_coefficients();
  stage_slab_filters(problem, ending.first_channel, reinterpret_cast<T*>(staged_filters));
  if (problem.has_settled_weight) await_inputs();

  int first = problem.result.part() * slab_length;
#pragma unroll 1
  for (int slot = 0; slot < kSlabsInFlight - 1; ++slot) start_loading(slot, first + slot * stride);
  __syncthreads();
  uint4 filters[kSlabTaps];
#pragma unroll
  for (int tap = 0; tap < kSlabTaps; ++tap) filters[tap] = staged_filters[tap][lane];

  for (int slot = 0; first < positions.count; first += stride, slot = (slot + 1) % kSlabsInFlight) {
    typename End::Rows rows;
    share_rows(positions.pixel_at(first + threadIdx.x), rows);
    typename End::GateInputs gate_inputs;
    ending.load_gate(0, rows, gate_inputs);
    __pipeline_wait_prior(kSlabsInFlight - 2);
    __syncthreads();
    start_loading((slot + kSlabsInFlight - 1) % kSlabsInFlight, first + (kSlabsInFlight - 1) * stride);

    const uint4* own = plane_in(slot, lane / 16) + (threadIdx.x - lane) + lane % 16;
    typename End::Sums sums = {};
#pragma unroll
    for (int i = 0; i < 2 * kSlabTaps; ++i) {
      const int tap = i / 2;
      const int half = i % 2;
      const uint4 pixels = load_squares<false>(own + tap / 3 * positions.pitch + tap % 3 + half * 16);
      multiply_add<T>(sums[half][0], pixels, {filters[tap].x, filters[tap].y});
      multiply_add<T>(sums[half][1], pixels, {filters[tap].z, filters[tap].w});
    }
    ending.store(0, rows, sums, gate_inputs);
  }
  ending.store_sums();
}

template <class T>
ConvCandidate slab_product_candidate(const ConvTask& example, int blocks_per_sm, int most_warps) {
  const bool transposed = example.pass == ConvPass::kInputGradient;
  const Positions positions(example.geometry);
  const int64_t channels = transposed ? example.geometry.in_channels : example.geometry.out_channels;
  const auto channel_blocks = static_cast<int>(ceil_div(channels, kSlabDepth));
  const int64_t most_parts = std::max(blocks_per_sm * cuda_context().sm_count / channel_blocks, 1);
  // All of a block's slabs are then about full.
  const int64_t strips = ceil_div(positions.count, most_parts * kWarpSize);
  const auto threads = static_cast<unsigned>(ceil_div(strips, ceil_div(strips, most_warps)) * kWarpSize);
  const int64_t parts = std::min(most_parts, ceil_div(positions.count, threads));
  // The planes start in different banks.
  const auto plane_length = static_cast<int>(round_up(threads + 2 * positions.halo, 8)) + 8 / kSlabPacks;
  const Grid grid{static_cast<unsigned>(parts * channel_blocks), threads,
                  sizeof(uint4) * kSlabsInFlight * kSlabPacks * plane_length};
  auto* kernel = with_ending_of(example, [](auto ending) { return slab_product_kernel<T, ending>; });
  // Enough for the longest rows, and within every GPU's means.
  constexpr int kMostSharedBytes = 88 << 10;
  allow_shared_memory(kernel, kMostSharedBytes);
  return {"Mezzo slabs, " + std::to_string(blocks_per_sm) + " blocks per SM", [=](const ConvTask& task) {
            const WithSums result = task.new_result(parts);
            launch(kernel, grid,
                   SlabProduct<T>{positions, (transposed ? task.dy : task.x).template data<T>(), task.weight.data<T>(),
                                  StripResult<T>(task, result, channel_blocks), plane_length, transposed,
                                  has_settled_weight(Cuda{}, task)});
            return result;
          }};
}

}  // namespace

ConvCandidates slab_product_candidates(Cuda, const ConvTask& task) {
  const ConvGeometry& geometry = task.geometry;
  const int64_t depth = task.pass == ConvPass::kForward ? geometry.in_channels : geometry.out_channels;
  if (task.pass == ConvPass::kWeightGradient || !fits_slabs(task) || geometry.rows.stride != 1 || depth != kSlabDepth)
    return {};
  ConvCandidates candidates;
  with_half_type(task.dtype, [&]<class T>(T) {
    candidates = {slab_product_candidate<T>(task, 1, kMaxStripWarps), slab_product_candidate<T>(task, 2, 8)};
  });
  return candidates;
}

}  // namespace mezzo
