// Our kernel for the forward pass and the input's gradient of narrow 3x3 filters at stride 1. A block brings slabs of
// pixels into shared memory, where all nine taps read them. Through L1 that would take over twice as long.

#include <cuda_pipeline.h>

#include <string>

#include "mezzo/ops/conv/positions.cuh"
#include "mezzo/ops/conv/slabs.cuh"
#include "mezzo/ops/conv/strip_ending.cuh"

namespace mezzo {
namespace {

constexpr int kSlabsInFlight = 3;

// A slab has a strip for each warp, and a halo at both ends. Each pack of channels has a plane of its own in it, so that
// eight positions in a row lie together wherever they start.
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

// As mma wants them: [tap and 16 channels of the source][pair of tiles][lane][8].
template <class T, int kDepth, int kTiles>
__device__ __forceinline__ void stage_slab_filters(const SlabProduct<T>& problem, int first_channel, T* filters) {
  using Tiles = Tiling<kTiles>;
  const auto place = [&](int channel, int tap, int k) -> T& {
    const int tile = Tiles::tile_of(channel);
    const int lane = Tiles::column_of(channel) * 4 + k % 8 / 2;
    const int group = (tap * kDepth + k) / 16 * (kTiles / 2) + tile / 2;
    return filters[(group * kWarpSize + lane) * 8 + tile % 2 * 4 + k / 8 % 2 * 2 + k % 2];
  };
  const int channels = problem.result.channels;
#pragma unroll 2
  for (int i = threadIdx.x; i < kSlabTaps * kDepth * kTiles; i += blockDim.x) {
    const int packs = problem.transposed ? kTiles : kDepth / kPackSize;
    const int inner = i % packs * kPackSize;
    const int tap = i / packs % kSlabTaps;
    const int outer = i / packs / kSlabTaps;
    const T* from = problem.transposed ? problem.weight + (outer * kSlabTaps + tap) * channels + first_channel + inner
                                       : problem.weight + first_channel * kSlabTaps * kDepth + i * kPackSize;
    Pack<T, kPackSize> pack{};
    if (first_channel + (problem.transposed ? inner : outer) < channels) pack = load_pack_early<kPackSize>(from);
    if (problem.transposed) {
#pragma unroll
      for (int j = 0; j < kPackSize; ++j) place(inner + j, kSlabTaps - 1 - tap, outer) = pack[j];
    } else {
#pragma unroll
      for (int j = 0; j < kPackSize; j += 2) store_pack(&place(outer, tap, inner + j), Pack<T, 2>{pack[j], pack[j + 1]});
    }
  }
}

template <class T, int kDepth, int kTiles, Ending kEnding, bool kHolds>
__global__ void __launch_bounds__(kMaxStripWarps* kWarpSize)
    slab_product_kernel(const __grid_constant__ SlabProduct<T> problem) {
  constexpr int kPlanes = kDepth / kPackSize;
  constexpr int kFilterWords = kSlabTaps * kDepth * kTiles;
  extern __shared__ uint4 filters[];
  const Positions& positions = problem.positions;
  const int lane = threadIdx.x % kWarpSize;
  const int slab_length = blockDim.x;
  const int stride = problem.result.parts() * slab_length;
  const auto slab_in = [&](int slot) { return filters + kFilterWords + slot * kPlanes * problem.plane_length; };
  const auto start_loading = [&](int slot, int first) {
    const int count = first < positions.count ? (slab_length + 2 * positions.halo) * kPlanes : 0;
    uint4* plane = slab_in(slot) + threadIdx.x % kPlanes * problem.plane_length;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const int pixel = positions.pixel_at(first - positions.halo + i / kPlanes);
      copy_or_clear(plane + i / kPlanes, problem.source + threadIdx.x % kPlanes * kPackSize, pixel, kDepth);
    }
    __pipeline_commit();
  };

  using End = StripEnding<T, kTiles, kEnding>;
  End ending(problem.result);
  if (!problem.has_settled_weight) await_inputs();
  ending.stage_coefficients();
  stage_slab_filters<T, kDepth, kTiles>(problem, ending.first_channel, reinterpret_cast<T*>(filters));
  if (problem.has_settled_weight) await_inputs();

  int first = problem.result.part() * slab_length;
#pragma unroll 1
  for (int slot = 0; slot < kSlabsInFlight - 1; ++slot) start_loading(slot, first + slot * stride);
  uint4 held[kSlabTaps];
  if constexpr (kHolds) {
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kSlabTaps; ++step) held[step] = filters[step * kWarpSize + lane];
  }
  for (int slot = 0; first < positions.count; first += stride, slot = (slot + 1) % kSlabsInFlight) {
    typename End::Rows rows;
    share_rows(positions.pixel_at(first + threadIdx.x), rows);
    typename End::GateInputs gate_inputs;
    ending.load_gate(0, rows, gate_inputs);
    __pipeline_wait_prior(kSlabsInFlight - 2);
    __syncthreads();
    start_loading((slot + kSlabsInFlight - 1) % kSlabsInFlight, first + (kSlabsInFlight - 1) * stride);

    const uint4* own = slab_in(slot) + lane / 16 * problem.plane_length + (threadIdx.x - lane) + lane % 16;
    typename End::Sums sums = {};
#pragma unroll
    for (int step = 0; step < kSlabTaps * kDepth / 16; ++step) {
      const int tap = step / (kDepth / 16);
      const uint4* row = own + step % (kDepth / 16) * 2 * problem.plane_length + tap / 3 * positions.pitch + tap % 3;
      const uint4 halves[] = {load_squares<false>(row), load_squares<false>(row + 16)};
#pragma unroll
      for (int pair = 0; pair < kTiles / 2; ++pair) {
        const uint4 b = kHolds ? held[tap] : filters[(step * (kTiles / 2) + pair) * kWarpSize + lane];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          multiply_add<T>(sums[half][2 * pair], halves[half], {b.x, b.y});
          multiply_add<T>(sums[half][2 * pair + 1], halves[half], {b.z, b.w});
        }
      }
    }
    ending.store(0, rows, sums, gate_inputs);
  }
  ending.store_sums();
}

template <class T, int kDepth, int kTiles, bool kHolds = false>
void add_slab_products(const ConvTask& example, int64_t channels, ConvCandidates& candidates) {
  constexpr int kPlanes = kDepth / kPackSize;
  constexpr int kStaticSharedBytes = 4 << 10;
  const CudaContext& context = cuda_context();
  const Positions positions(example.geometry);
  const auto channel_blocks = static_cast<int>(ceil_div(channels, kTiles * 8));
  const int64_t strips = ceil_div(positions.count, kWarpSize);
  auto* kernel = with_ending_of(example, [](auto ending) { return slab_product_kernel<T, kDepth, kTiles, ending, kHolds>; });
  const int shared_limit = context.shared_memory_per_block - kStaticSharedBytes;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit),
             "preparing a kernel");
  for (const int blocks_per_sm : {1, 2}) for (const int most : {12, 8, 6}) {
    // All of a block's slabs are then about full.
    const int64_t most_parts = std::max(blocks_per_sm * context.sm_count / channel_blocks, 1);
    const int64_t share = ceil_div(strips, most_parts);
    const auto threads = static_cast<int>(std::max<int64_t>(ceil_div(share, ceil_div(share, most)), 2)) * kWarpSize;
    const int64_t parts = std::min(most_parts, ceil_div(positions.count, threads));
    // The planes start in different banks.
    const auto plane_length = static_cast<int>(round_up(threads + 2 * positions.halo, 8)) + 8 / kPlanes;
    const int64_t slots = std::min<int64_t>(ceil_div(positions.count, parts * threads), kSlabsInFlight);
    const size_t shared_bytes = (kSlabTaps * kDepth * kTiles + slots * kPlanes * plane_length) * sizeof(uint4);
    if (shared_bytes > static_cast<size_t>(shared_limit)) continue;
    const Grid grid{static_cast<unsigned>(parts * channel_blocks), static_cast<unsigned>(threads), shared_bytes};
    const auto run = [=](const ConvTask& task) {
      const bool transposed = task.pass == ConvPass::kInputGradient;
      const WithSums result = task.new_result(parts);
      launch(kernel, grid,
             SlabProduct<T>{positions, (transposed ? task.dy : task.x).template data<T>(), task.weight.data<T>(),
                            StripResult<T>(task, result, channel_blocks), plane_length, transposed,
                            trial("TRY_SETTLED") && has_settled_weight(Cuda{}, task)});
      return result;
    };
    candidates.push_back({"Mezzo slabs, " + std::to_string(kTiles * 8) + " channels, " + std::to_string(blocks_per_sm) + " blocks per SM" + std::to_string(most) + (kHolds ? " held" : ""), run});
  }
}

}  // namespace

ConvCandidates slab_product_candidates(Cuda, const ConvTask& task) {
  const ConvGeometry& geometry = task.geometry;
  if (task.pass == ConvPass::kWeightGradient || !fits_slabs(task) || geometry.rows.stride != 1) return {};
  const bool transposed = task.pass == ConvPass::kInputGradient;
  const int64_t depth = transposed ? geometry.out_channels : geometry.in_channels;
  const int64_t channels = transposed ? geometry.in_channels : geometry.out_channels;
  ConvCandidates candidates;
  with_half_type(task.dtype, [&]<class T>(T) {
    if (depth == 16) add_slab_products<T, 16, 2>(task, channels, candidates);
    if (depth == 16) add_slab_products<T, 16, 2, true>(task, channels, candidates);
    if (depth == 32) add_slab_products<T, 32, 4>(task, channels, candidates);
    if (depth == 32) add_slab_products<T, 32, 2>(task, channels, candidates);
    if (depth == 64) add_slab_products<T, 64, 2>(task, channels, candidates);
  });
  return candidates;
}

}  // namespace mezzo
