// Our kernel for the gradient of a small weight. Each warp sums one tile of it over one slice of the pixels, and a
// second kernel adds the slices, so there are no atomics. The sums are FP32 until that second kernel stores them.

#include <string>

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/conv/sm80/gather.cuh"

namespace mezzo {
namespace {

constexpr int kWarps = 4;
constexpr int kPixelsPerLane = 8;

struct Split {
  int channels;
  int tap_groups;  // of 8 packs along the patch
  int tiles;       // of the weight: tap groups times channel groups
  int slices;
  int pixels_per_slice;
};

// The sum runs over pixels, so mma wants one element of two pixels in a word, where memory has two of one.
template <int N>
__device__ __forceinline__ uint32_t pair_up(const Words<N>* pixels, int element) {
  return __byte_perm(pixels[0][element / 2], pixels[1][element / 2], element % 2 == 0 ? 0x5410 : 0x7632);
}

template <class T, int P, int kTiles>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    weight_gradient_kernel(const __grid_constant__ Gather gather, Split split, const T* x, const T* dy, float* slices) {
  const int warp = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const int slice = warp / split.tiles;
  const int k = (warp % split.tiles % split.tap_groups * 8 + lane_row()) * P;
  const int first_channel = warp % split.tiles / split.tap_groups * kTiles * 8;
  const int channel = first_channel + lane_row() * kTiles;
  const Reach tap = gather.tap(k);
  await_inputs();
  if (slice >= split.slices) return;

  float sums[P / 2][kTiles][4] = {};
  const int end = min(gather.pixels, (slice + 1) * split.pixels_per_slice);
  for (int first = slice * split.pixels_per_slice; first < end; first += kWarpSize) {
    const Reach located = gather.pixel(first + threadIdx.x % kWarpSize);
    Words<P> inputs[kPixelsPerLane];
    Words<kTiles> gradients[kPixelsPerLane];
#pragma unroll
    for (int i = 0; i < kPixelsPerLane; ++i) {
      const int pixel = i * 4 + lane_column();
      inputs[i] = load_tap<P>(x, located.of_lane(pixel), tap);
      gradients[i] = load_words_if<kTiles>(first + pixel < end && channel < split.channels,
                                           dy + ((first + pixel) * split.channels + channel));
    }
#pragma unroll
    for (int i = 0; i < kPixelsPerLane; i += 4) {
#pragma unroll
      for (int word = 0; word < P / 2; ++word) {
        const uint4 a{pair_up<P>(inputs + i, 2 * word), pair_up<P>(inputs + i, 2 * word + 1),
                      pair_up<P>(inputs + i + 2, 2 * word), pair_up<P>(inputs + i + 2, 2 * word + 1)};
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          multiply_add<T>(sums[word][tile], a,
                          {pair_up<kTiles>(gradients + i, tile), pair_up<kTiles>(gradients + i + 2, tile)});
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    const int filter = first_channel + 2 * lane_column() * kTiles + i;
    Floats<P> values;
#pragma unroll
    for (int j = 0; j < P; ++j) values[j] = sums[j / 2][i % kTiles][j % 2 * 2 + i / kTiles];
    if (filter < split.channels && k < gather.patch_size) {
      store_pack(slices + (int64_t{slice} * split.channels + filter) * gather.patch_size + k, values);
    }
  }
}

template <class T, int P, int kTiles>
ConvCandidate candidate(const Gather& gather, int channels, int warps_per_sm) {
  Split split{channels, static_cast<int>(ceil_div(gather.patch_size, 8 * P))};
  split.tiles = split.tap_groups * static_cast<int>(ceil_div(channels, kTiles * 8));
  const int wanted = std::max(warps_per_sm * cuda_context().sm_count / split.tiles, 1);
  split.pixels_per_slice = static_cast<int>(round_up(ceil_div(gather.pixels, wanted), kWarpSize));
  split.slices = static_cast<int>(ceil_div(gather.pixels, split.pixels_per_slice));
  const auto run = [=](const ConvTask& task) {
    const Tensor result = task.new_result().values;
    const Tensor slices = Tensor::empty({split.slices, result.numel()}, DType::kFloat32, task.device);
    launch(weight_gradient_kernel<T, P, kTiles>,
           {static_cast<unsigned>(ceil_div(split.slices * split.tiles, kWarps)), kWarps * kWarpSize}, gather, split,
           task.x.data<T>(), task.dy.data<T>(), slices.data<float>());
    sum_rows(Cuda{}, slices, result);
    return WithSums{result};
  };
  return {
      "Mezzo slices, " + std::to_string(kTiles * 8) + " channels, " + std::to_string(warps_per_sm) + " warps per SM",
      run};
}

}  // namespace

ConvCandidates weight_gradient_candidates(Cuda, const ConvTask& task) {
  ConvCandidates candidates;
  const int64_t channels = task.geometry.out_channels;
  // Every tile of the weight reads x or dy again, which only a small weight can afford.
  if (task.pass != ConvPass::kWeightGradient || !Gather::supports(task) ||
      channels * task.geometry.patch_size() > 64 * 576)
    return candidates;
  const Gather gather(task.geometry, false);
  for_each_tiling(task.dtype, gather.depth, channels, [&]<class T, int P, int kTiles>(T, Int<P>, Int<kTiles>) {
    for (const int warps_per_sm : {8, 4, 12, 16})
      candidates.push_back(candidate<T, P, kTiles>(gather, static_cast<int>(channels), warps_per_sm));
  });
  return candidates;
}

}  // namespace mezzo
