// The covariance of an image's channels, on compute capability 9.0. Each block sums one square of it, on or above the
// diagonal, over its slice of the pixels, and a second kernel adds the slices. Values are measured from a typical one
// of their channel, so a large mean does not cancel, and halved, so that the difference cannot overflow.

#include "mezzo/ops/fusion/projected_norm.h"
#include "mezzo/ops/matmul/sm90/tma.cuh"

namespace mezzo {
namespace {

constexpr int kGramSide = 2 * kTileSide;
constexpr int kGramThreads = 2 * kGroupThreads;
constexpr int kGramStages = 6;
constexpr int kGramStageBytes = 4 * kTileBytes;
// A GEMM is two tiles wide, even where the second is not wanted.
constexpr int kGramSharedBytes = kSwizzleBytes + kGramStages * kGramStageBytes + kTileBytes;

struct Slices {
  int pixels;
  int channels;
  int pixels_per_slice;
  // Of the measured values, for each slice: [channels, channels] wgmmas, and then [channels] sums.
  float* sums;
  float* shifts;  // added to the halved values
};

// Of three pixels that lie far apart. Where they agree, the mean may be large, and differences from one are exact.
[[maybe_unused]] __device__ float origin_of(float a, float b, float c) {
  return fmaxf(fabsf(b - a), fabsf(c - a)) < fabsf(a) / 4 ? a : 0;
}

template <class T>
__global__ void __launch_bounds__(kGramThreads, 1)
    slice_covariance_kernel([[maybe_unused]] Slices slices, [[maybe_unused]] const T* x) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  constexpr int kPacks = kGramStageBytes / 16 / kGramThreads;
  const int channels = slices.channels;
  int square = blockIdx.x;
  int left = 0;
  for (; square * kGramSide > left; left += kGramSide) square -= left / kGramSide + 1;
  const int top = square * kGramSide;
  // A stage holds the square's channels, `across` tiles of them, for as many pixels as fit. A thread keeps to one pack.
  const int across = top != left ? 4 : channels > kTileSide ? 2 : 1;
  const int lanes = across * 8;
  const int lane = threadIdx.x % lanes;
  const int first_row = threadIdx.x / lanes;
  const int row_step = kGramThreads / lanes;
  const int channel = (lane < 16 ? top : left) + lane % 16 * kPackSize;
  const int first = blockIdx.y * slices.pixels_per_slice;
  const int end = channel < channels ? min(first + slices.pixels_per_slice, slices.pixels) : 0;
  const int stage_pixels = kPacks * row_step;
  const int steps = (min(slices.pixels_per_slice, slices.pixels - first) + stage_pixels - 1) / stage_pixels;
  const uint32_t start = start_of_tiles();
  uint32_t places[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const int row = first_row + i * row_step;
    places[i] = start + (row / kTileSide * across + lane / 8) * kTileBytes + swizzled(row % kTileSide, lane % 8);
  }
  const auto pixel_of = [&](int step, int i) { return first + step * stage_pixels + first_row + i * row_step; };
  const auto load = [&](int step) {
#pragma unroll
    for (int i = 0; i < kPacks && step < steps; ++i) {
      const int pixel = pixel_of(step, i);
      copy_piece(places[i] + step % kGramStages * kGramStageBytes, x + (pixel < end ? pixel * channels + channel : 0),
                 pixel < end);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  await_inputs();
  Pack<T, kPackSize> samples[3];
  for (int i = 0; i < 3; ++i) {
    const int pixel = static_cast<int>(int64_t{slices.pixels} * (17 + 31 * i) / 97);
    samples[i] = load_pack<kPackSize>(x + (pixel * channels + min(channel, channels - kPackSize)));
  }
  for (int step = 0; step < kGramStages - 1; ++step) load(step);
  Floats<kPackSize> origins;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) origins[i] = origin_of(samples[0][i], samples[1][i], samples[2][i]) / -2;
  const Pack<T, kPackSize> shifts = narrow<T>(origins);
  const Pack<T, 2> halves = narrow<T>(Floats<2>{0.5F, 0.5F});

  const int group = own_group();
  Accumulator products = {};
  Floats<kPackSize> totals{};
  for (int step = 0; step < steps; ++step) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kGramStages - 2) : "memory");
    const auto own = [&](int i) {
      return static_cast<T*>(__cvta_shared_to_generic(places[i] + step % kGramStages * kGramStageBytes));
    };
    Pack<T, kPackSize> packs[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) packs[i] = load_pack<kPackSize>(own(i));
#pragma unroll
    for (int i = 0; i < kPacks * kPackSize; i += 2) {
      Pair& pair = reinterpret_cast<Pair&>(packs[i / kPackSize][i % kPackSize]);
      if (pixel_of(step, i / kPackSize) < end)
        pair =
            __hfma2(pair, reinterpret_cast<const Pair&>(halves), reinterpret_cast<const Pair&>(shifts[i % kPackSize]));
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) store_pack(own(i), packs[i]);
    if (top == left) {
#pragma unroll
      for (int i = 0; i < kPacks * kPackSize; ++i)
        totals[i % kPackSize] += static_cast<float>(packs[i / kPackSize][i % kPackSize]);
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    load(step + kGramStages - 1);
    // With one tile across, the groups take the pixels in turn, and each has its own sums.
    const uint32_t stage = start + step % kGramStages * kGramStageBytes;
#pragma unroll 1
    for (int tile = group; tile < (across == 4 ? 2 : 4); tile += 2) {
      const int columns = across == 4 ? 2 : across == 2 ? tile - group : tile;
      pin(products);
      wgmma_fence();
      issue_wgmma<T>(products, SharedOperand<true>{stage + tile * kTileBytes},
                     SharedOperand<true>{stage + columns * kTileBytes});
      wgmma_commit();
      wgmma_wait();
      pin(products);
    }
  }

  const int64_t slice_size = (channels + 1) * channels;
  float* sums = slices.sums + blockIdx.y * slice_size * (across == 1 ? 2 : 1);
#pragma unroll
  for (int i = 0; i < 64; i += 2) {
    const int row = top + (across == 1 ? 0 : group * kTileSide) + thread_in_group() / kWarpSize * 16 + i / 2 % 2 * 8 +
                    threadIdx.x % kWarpSize / 4;
    const int column = left + i / 4 * 8 + threadIdx.x % 4 * 2;
    if (row < channels && column < channels)
      store_pack(sums + (across == 1 ? group * slice_size : 0) + row * channels + column,
                 Floats<2>{products[i], products[i + 1]});
  }
  if (top != left) return;
  __syncthreads();
  auto* of_thread = static_cast<float*>(__cvta_shared_to_generic(start));
  store_pack(of_thread + threadIdx.x * kPackSize, totals);
  if (blockIdx.y == 0 && first_row == 0 && channel < channels) store_pack(slices.shifts + channel, widen(shifts));
  __syncthreads();
  if (threadIdx.x >= min(lanes * kPackSize, channels - top)) return;
  float total = 0;
  for (int row = 0; row < row_step; ++row) total += of_thread[row * lanes * kPackSize + threadIdx.x];
  sums[channels * channels + top + threadIdx.x] = total;
  if (across == 1) sums[slice_size + channels * channels + threadIdx.x] = 0;
#endif
}

// A block takes 32 elements of one row: threadIdx.x picks the element, and threadIdx.y the slices.
__global__ void covariance_kernel(Slices slices, int count, float* means, float* matrix) {
  __shared__ float3 of_lane[kWarpSize][kWarpSize];
  const int channels = slices.channels;
  const int row = blockIdx.y;
  const int column = blockIdx.x * kWarpSize + threadIdx.x;
  await_inputs();
  if (blockIdx.x < row / kWarpSize) return;
  float3 own{};
#pragma unroll 4
  for (int slice = threadIdx.y; slice < count; slice += blockDim.y) {
    const float* sums = slices.sums + int64_t{slice} * (channels + 1) * channels;
    own = {own.x + sums[row * channels + column], own.y + sums[channels * channels + row],
           own.z + sums[channels * channels + column]};
  }
  of_lane[threadIdx.y][threadIdx.x] = own;
  __syncthreads();
  if (threadIdx.y != 0 || column < row) return;
  double3 all{};
  for (unsigned lane = 0; lane < blockDim.y; ++lane) {
    const float3 part = of_lane[lane][threadIdx.x];
    all = {all.x + part.x, all.y + part.y, all.z + part.z};
  }
  const double share = 1.0 / slices.pixels;
  matrix[row * channels + column] = matrix[column * channels + row] =
      static_cast<float>(4 * share * (all.x - all.y * all.z * share));
  if (row == column) means[row] = static_cast<float>(2 * (all.y * share - slices.shifts[row]));
}

}  // namespace

Covariance measure_covariance(Cuda, const Tensor& x) {
  const int64_t channels = x.size(-1);
  const int64_t pixels = x.numel() / channels;
  const int64_t side = ceil_div(channels, kGramSide);
  const int64_t squares = side * (side + 1) / 2;
  const int64_t per_slice =
      round_up(ceil_div(pixels, std::max<int64_t>(cuda_context().sm_count / squares, 1)), kTileSide);
  const int64_t blocks = ceil_div(pixels, per_slice);
  const int64_t count = blocks * (channels > kTileSide ? 1 : 2);
  const auto floats = [&](Shape shape) { return Tensor::empty(std::move(shape), DType::kFloat32, x.device()); };
  const Tensor sums = floats({count, channels + 1, channels});
  const Tensor shifts = floats({channels});
  const Slices slices{static_cast<int>(pixels), static_cast<int>(channels), static_cast<int>(per_slice),
                      sums.data<float>(), shifts.data<float>()};
  with_half_type(x.dtype(), [&]<class T>(T) {
    auto* kernel = slice_covariance_kernel<T>;
    allow_shared_memory(kernel, kGramSharedBytes);
    launch(kernel, {dim3(squares, blocks), kGramThreads, kGramSharedBytes}, slices, x.data<T>());
  });
  Covariance result{floats({channels}), floats({channels, channels})};
  launch(covariance_kernel,
         {dim3(channels / kWarpSize, channels), dim3(kWarpSize, std::clamp<int64_t>(count / 8, 2, kWarpSize))}, slices,
         static_cast<int>(count), result.means.data<float>(), result.matrix.data<float>());
  return result;
}

}  // namespace mezzo
