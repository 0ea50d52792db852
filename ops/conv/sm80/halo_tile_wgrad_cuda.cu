// Our kernel for the gradient of narrow 3x3 filters. A block brings a halo tile of pixels of x and dy into
// shared memory once, where a warp for each tap reads it at that tap's offset. A second kernel adds the blocks' sums,
// so there are no atomics. They are FP32 until that one stores them.

#include <cuda_pipeline.h>

#include <string>

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/conv/positions.cuh"
#include "mezzo/ops/conv/sm80/halo_tile.cuh"

namespace mezzo {
namespace {

constexpr int kHaloTileBytes = 80 << 10;

// At stride 2, x is staged as four planes of dy's size, one for each corner of its 2x2 squares.
struct HaloTiles {
  constexpr int plane_length() const { return length + 2 * positions.halo; }

  // The row of the staged x that a tap pairs with the first of dy.
  template <int kPlanes>
  __device__ int start_of(int r, int s) const {
    if (kPlanes == 1) return r * positions.pitch + s;
    return ((r != 1) * 2 + (s != 1)) * plane_length() + (r != 0) * positions.pitch + (s != 0);
  }

  // Of the top left corner of the square behind that pixel of dy.
  __device__ int corner_behind(int pixel) const {
    const int column = by_width.split(pixel);
    return 4 * pixel * positions.width + 2 * column;
  }

  Positions positions;  // of dy
  Divisor by_width;
  int in;
  int out;
  int length;  // in positions, a multiple of 16
};

// Of a pack, in packs. Those of eight rows in a column then lie in different banks.
template <int kPacks>
__device__ __forceinline__ int place_in_halo_tile(int row, int pack) {
  return row * kPacks + (pack ^ (row / (8 / kPacks) & (kPacks - 1)));
}

// A block takes kSide channels of each tensor, by blockIdx.y and z.
template <class T, int kSide, int kPlanes>
__global__ void __launch_bounds__(kHaloTaps* kWarpSize)
    halo_tile_wgrad_kernel(const __grid_constant__ HaloTiles halo_tiles, const T* x, const T* dy,
                           bool has_settled_operands, float* slices) {
  constexpr int kPacks = kSide / kPackSize;
  constexpr int kSquares = kSide / 16;
  extern __shared__ uint4 gradients[];
  uint4* inputs = gradients + halo_tiles.length * kPacks;
  const Positions& positions = halo_tiles.positions;
  const int tap = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int pack = threadIdx.x % kPacks;
  const auto each_row = [&](int first, int rows, auto stage) {
#pragma unroll 2
    for (int row = threadIdx.x / kPacks; row < rows; row += blockDim.x / kPacks)
      stage(row, positions.pixel_at(first + row));
  };
  x += blockIdx.y * kSide + pack * kPackSize;
  dy += blockIdx.z * kSide + pack * kPackSize;
  float sums[kSquares][kPacks][4] = {};
  // On the side branch, the kernel before this one makes neither operand, so only the stores must wait for it.
  if (!has_settled_operands) await_inputs();
  for (int first = blockIdx.x * halo_tiles.length; first < positions.count; first += gridDim.x * halo_tiles.length) {
    each_row(first, halo_tiles.length, [&](int row, int pixel) {
      copy_pixel(gradients + place_in_halo_tile<kPacks>(row, pack), dy, pixel, halo_tiles.out);
    });
    each_row(first - positions.halo, halo_tiles.plane_length(), [&](int row, int pixel) {
      const int corner = kPlanes == 1 ? pixel : halo_tiles.corner_behind(max(pixel, 0));
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        copy_pixel(inputs + place_in_halo_tile<kPacks>(plane * halo_tiles.plane_length() + row, pack), x,
                   pixel < 0 ? pixel : corner + plane / 2 * 2 * positions.width + plane % 2, halo_tiles.in);
      }
    });
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    // The shuffle of packs repeats every 16 rows.
    const uint4* of_dy[kSquares];
    const uint4* of_x[kSquares];
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      of_dy[i] = gradients + place_in_halo_tile<kPacks>(lane / 16 * 8 + lane % 8, 2 * i + lane / 8 % 2);
      of_x[i] = inputs + place_in_halo_tile<kPacks>(halo_tiles.start_of<kPlanes>(tap / 3, tap % 3) + lane % 16,
                                                    2 * i + lane / 16);
    }
#pragma unroll 4
    for (int row = 0; row < halo_tiles.length; row += 16) {
      uint4 a[kSquares];
      uint4 b[kSquares];
#pragma unroll
      for (int i = 0; i < kSquares; ++i)
        a[i] = load_squares<true>(of_dy[i] + row * kPacks), b[i] = load_squares<true>(of_x[i] + row * kPacks);
#pragma unroll
      for (int i = 0; i < kSquares * kSquares; ++i) {
        const uint4& columns = b[i % kSquares];
        multiply_add<T>(sums[i / kSquares][i % kSquares * 2], a[i / kSquares], {columns.x, columns.y});
        multiply_add<T>(sums[i / kSquares][i % kSquares * 2 + 1], a[i / kSquares], {columns.z, columns.w});
      }
    }
    __syncthreads();
  }
  if (has_settled_operands) await_inputs();
#pragma unroll
  for (int i = 0; i < kSquares * kPacks * 2; ++i) {
    const float* pair = sums[i / (2 * kPacks)][i / 2 % kPacks] + i % 2 * 2;
    const int filter = blockIdx.z * kSide + i / (2 * kPacks) * 16 + i % 2 * 8 + lane_row();
    const int channel = blockIdx.y * kSide + i / 2 % kPacks * 8 + lane_column() * 2;
    store_pack(slices + ((blockIdx.x * halo_tiles.out + filter) * kHaloTaps + tap) * halo_tiles.in + channel,
               Floats<2>{pair[0], pair[1]});
  }
}

template <class T, int kSide>
void add_halo_tile_wgrad(ConvGeometry geometry, int blocks_per_sm, ConvCandidates& candidates) {
  const auto planes = static_cast<int>(geometry.rows.stride * geometry.columns.stride);
  for (ConvAxis* axis : {&geometry.rows, &geometry.columns}) axis->length = axis->out_length();
  HaloTiles halo_tiles{Positions(geometry), Divisor(geometry.columns.length), static_cast<int>(geometry.in_channels),
                       static_cast<int>(geometry.out_channels)};
  constexpr int kRowBytes = kSide * sizeof(T);
  const int tiles = halo_tiles.in / kSide * (halo_tiles.out / kSide);
  const int longest = (kHaloTileBytes / kRowBytes - planes * 2 * halo_tiles.positions.halo) / (1 + planes) / 16 * 16;
  const int64_t parts = std::max(blocks_per_sm * cuda_context().sm_count / tiles, 1);
  const int64_t share = ceil_div(halo_tiles.positions.count, parts);
  // A second block loads while the first multiplies. Where one halo tile would do, it only crowds out the main stream.
  if (blocks_per_sm > 1 && blocks_per_sm * share <= longest) return;
  halo_tiles.length = static_cast<int>(round_up(ceil_div(share, ceil_div(share, longest)), 16));
  const int64_t count = std::min(ceil_div(halo_tiles.positions.count, halo_tiles.length), parts);
  auto* kernel = planes == 1 ? halo_tile_wgrad_kernel<T, kSide, 1> : halo_tile_wgrad_kernel<T, kSide, 4>;
  allow_shared_memory(kernel, kHaloTileBytes);
  const Grid grid{dim3(count, halo_tiles.in / kSide, halo_tiles.out / kSide), kHaloTaps * kWarpSize,
                  static_cast<size_t>(halo_tiles.length + planes * halo_tiles.plane_length()) * kRowBytes};
  const auto run = [=](const ConvTask& task) {
    const WithSums result = task.new_result();
    const Tensor slices = Tensor::empty({count, result.values.numel()}, DType::kFloat32, task.device);
    launch(kernel, grid, halo_tiles, task.x.data<T>(), task.dy.data<T>(), has_settled_operands(Cuda{}, task),
           slices.data<float>());
    sum_rows(Cuda{}, slices, result.values);
    return result;
  };
  candidates.push_back(
      {"Mezzo halo tiles, " + std::to_string(kSide) + " channels, " + std::to_string(blocks_per_sm) + " blocks per SM",
       run});
}

}  // namespace

ConvCandidates halo_tile_wgrad_candidates(Cuda, const ConvTask& task) {
  const int64_t in = task.geometry.in_channels;
  const int64_t out = task.geometry.out_channels;
  if (task.pass != ConvPass::kWeightGradient || !fits_halo_tiles(task) || (in | out) % 16 != 0 || in * out > 64 * 64)
    return {};
  ConvCandidates candidates;
  with_half_type(task.dtype, [&]<class T>(T) {
    for (const int blocks_per_sm : {1, 2}) {
      if ((in | out) % 32 == 0) add_halo_tile_wgrad<T, 32>(task.geometry, blocks_per_sm, candidates);
      add_halo_tile_wgrad<T, 16>(task.geometry, blocks_per_sm, candidates);
    }
  });
  return candidates;
}

}  // namespace mezzo
