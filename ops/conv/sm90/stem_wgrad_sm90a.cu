// Our kernel for the wgrad of a 4-channel input on compute capability 9.0. Each group of four warps lays out
// the patches of 64 pixels at a time in shared memory, and sums the whole weight over its slice of the pixels. A second
// kernel adds the slices, so there are no atomics. The sums are FP32 until that one stores them.

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/conv/sm80/gather.cuh"
#include "mezzo/ops/matmul/sm90/wgmma.cuh"

namespace mezzo {
namespace {

constexpr int kDepth = 4;
constexpr int kMaxProducts = 2;

struct StemProblem {
  Gather gather;
  int channels;
  Reach taps[kMaxProducts * kWgmmaColumns / kDepth];
};

constexpr int group_bytes(int products) { return (1 + 2 * products) * kTileBytes; }

template <class T, int kProducts>
__global__ void __launch_bounds__(kGroupThreads, 3)
    stem_gradient_kernel([[maybe_unused]] const __grid_constant__ StemProblem problem, [[maybe_unused]] const T* x,
                         [[maybe_unused]] const T* dy, [[maybe_unused]] float* slices) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(kSwizzleBytes) std::byte shared[];
  const Gather& gather = problem.gather;
  const uint32_t gradients = shared_address(shared);
  const uint32_t patches = gradients + kTileBytes;
  const int thread = threadIdx.x;
  const int first_channel = blockIdx.y * kTileSide;
  Accumulator sums[kProducts] = {};
  await_inputs();

  // Batch norm wrote dy in ascending order, so its end is still in L2.
  for (int tile = (gather.pixels - 1) / kTileSide - static_cast<int>(blockIdx.x); tile >= 0; tile -= gridDim.x) {
    for (int row = thread / 8; row < kTileSide; row += kGroupThreads / 8) {
      const int pixel = tile * kTileSide + row;
      const bool present = pixel < gather.pixels;
      copy_piece(gradients + swizzled(row, thread % 8),
                 dy + (present ? pixel * problem.channels + first_channel + thread % 8 * kPackSize : 0), present);
    }
    // Two threads share a pixel. Columns past the patch keep whatever they held; their sums are not stored.
    const Reach pixel = gather.pixel(tile * kTileSide + thread / 2);
#pragma unroll 5
    for (int piece = 0; piece * kPackSize < gather.patch_size; ++piece) {
      const Reach tap = problem.taps[piece * 2 + thread % 2];
      copy_half_piece(patches + piece / 8 * kTileBytes + swizzled(thread / 2, piece % 8) + thread % 2 * 8,
                      x + (pixel.has(tap) ? pixel.offset + tap.offset : 0), pixel.has(tap));
    }
    finish_copies();
    __syncthreads();
    for (Accumulator& product : sums) pin(product);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kProducts; ++i)
      issue_wgmma<T>(sums[i], SharedOperand<true>{gradients}, SharedOperand<true>{patches + i * 2 * kTileBytes});
    wgmma_commit();
    wgmma_wait();
    for (Accumulator& product : sums) pin(product);
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kProducts * 64; i += 2) {
    const int filter = first_channel + thread / kWarpSize * 16 + i / 2 % 2 * 8 + lane_row();
    const int k = i / 4 * 8 + lane_column() * 2;
    float* to = slices + (int64_t{blockIdx.x} * problem.channels + filter) * gather.patch_size + k;
    if (k < gather.patch_size) store_pack(to, Floats<2>{sums[i / 64][i % 64], sums[i / 64][i % 64 + 1]});
  }
#endif
}

template <class T, int kProducts>
ConvCandidate candidate(const StemProblem& problem) {
  auto* kernel = stem_gradient_kernel<T, kProducts>;
  const int resident = blocks_per_sm_of(kernel, kGroupThreads, group_bytes(kProducts));
  const int channel_blocks = problem.channels / kTileSide;
  const int64_t count = std::clamp<int64_t>(resident * cuda_context().sm_count / channel_blocks, 1,
                                            ceil_div(problem.gather.pixels, kTileSide));
  const auto run = [=](const ConvTask& task) {
    const WithSums result = task.new_result();
    const Tensor slices = Tensor::empty({count, result.values.numel()}, DType::kFloat32, task.device);
    launch(kernel, {dim3(count, channel_blocks), kGroupThreads, group_bytes(kProducts)}, problem, task.x.data<T>(),
           task.dy.data<T>(), slices.data<float>());
    sum_rows(Cuda{}, slices, result.values);
    return result;
  };
  return {"Mezzo stem gradient", run};
}

}  // namespace

ConvCandidates stem_gradient_candidates(Cuda, const ConvTask& task) {
  const ConvGeometry& geometry = task.geometry;
  if (!has_warpgroups() || task.pass != ConvPass::kWeightGradient || !Gather::supports(task) ||
      geometry.in_channels != kDepth || geometry.out_channels % kTileSide != 0 || geometry.out_channels > 1024 ||
      geometry.patch_size() > kMaxProducts * kWgmmaColumns) {
    return {};
  }
  StemProblem problem{Gather(geometry, false), static_cast<int>(geometry.out_channels)};
  for (int i = 0; i < std::ssize(problem.taps); ++i) problem.taps[i] = problem.gather.tap(i * kDepth);
  ConvCandidates candidates;
  with_half_type(task.dtype, [&]<class T>(T) {
    candidates.push_back(geometry.patch_size() > kWgmmaColumns ? candidate<T, 2>(problem) : candidate<T, 1>(problem));
  });
  return candidates;
}

}  // namespace mezzo
