// Our kernel for the gradient of narrow 3x3 filters. A block brings a slab of pixels of x and dy into
// shared memory once, where a warp for each tap reads it at that tap's offset. A second kernel adds the blocks' sums,
// so there are no atomics. They are FP32 until that one stores them.

#include <cuda_pipeline.h>

#include <string>

#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/conv/gather.cuh"
#include "mezzo/ops/conv/positions.cuh"
#include "mezzo/ops/reduce/kernels.h"

namespace mezzo {
namespace {

constexpr int kTaps = 9;
constexpr int kSlabBytes = 80 << 10;

// At stride 2, x is staged as four planes of dy's size, one for each corner of its 2x2 squares.
struct Slabs {
  constexpr int plane_length() const { return length + 2 * positions.halo; }

  // The row of the staged x that a tap pairs with the first of dy.
  __device__ int start_of(int r, int s) const {
    if (planes == 1) return r * positions.pitch + s;
    return ((r != 1) * 2 + (s != 1)) * plane_length() + (r != 0) * positions.pitch + (s != 0);
  }

  __device__ int pixel_in_plane(int pixel_of_dy, int plane) const {
    if (planes == 1) return pixel_of_dy;
    const int column = by_width.split(pixel_of_dy);
    return (2 * pixel_of_dy + plane / 2) * 2 * positions.width + 2 * column + plane % 2;
  }

  Positions positions;  // of dy
  Divisor by_width;
  int in;
  int out;
  int planes;
  int length;  // in positions, a multiple of 16
};

// Of a pack, in packs. Those of eight rows in a column then lie in different banks.
template <int kPacks>
__device__ __forceinline__ int place_in_slab(int row, int pack) {
  return row * kPacks + (pack ^ (row / (8 / kPacks) & (kPacks - 1)));
}

// 16 positions by 16 channels, transposed: four squares of 8, of which each lane addresses one row.
__device__ __forceinline__ uint4 load_transposed([[maybe_unused]] const uint4* row) {
  uint4 words{};
#if __CUDA_ARCH__ >= 800
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
#endif
  return words;
}

// A block takes kSide channels of each tensor, by blockIdx.y and z.
template <class T, int kSide>
__global__ void __launch_bounds__(kTaps* kWarpSize)
    slab_gradient_kernel(const __grid_constant__ Slabs slabs, const T* x, const T* dy, float* slices) {
  constexpr int kPacks = kSide / kPackSize;
  constexpr int kSquares = kSide / 16;
  extern __shared__ uint4 gradients[];
  uint4* inputs = gradients + slabs.length * kPacks;
  const Positions& positions = slabs.positions;
  const int tap = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const auto stage = [&](uint4* to, int first_row, int first, int rows, auto address_of) {
#pragma unroll 2
    for (int i = threadIdx.x; i < rows * kPacks; i += blockDim.x) {
      const int pixel = positions.pixel_at(first + i / kPacks);
      uint4* place = to + place_in_slab<kPacks>(first_row + i / kPacks, i % kPacks);
      if (pixel < 0) *place = {};
      if (pixel >= 0) __pipeline_memcpy_async(place, address_of(pixel) + i % kPacks * kPackSize, 16);
    }
  };
  float sums[kSquares][kPacks][4] = {};
  await_inputs();
  for (int first = blockIdx.x * slabs.length; first < positions.count; first += gridDim.x * slabs.length) {
    stage(gradients, 0, first, slabs.length, [&](int pixel) { return dy + (pixel * slabs.out + blockIdx.z * kSide); });
    for (int plane = 0; plane < slabs.planes; ++plane) {
      stage(inputs, plane * slabs.plane_length(), first - positions.halo, slabs.plane_length(),
            [&](int pixel) { return x + (slabs.pixel_in_plane(pixel, plane) * slabs.in + blockIdx.y * kSide); });
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    // The shuffle of packs repeats every 16 rows.
    const uint4* of_dy[kSquares];
    const uint4* of_x[kSquares];
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      of_dy[i] = gradients + place_in_slab<kPacks>(lane / 16 * 8 + lane % 8, 2 * i + lane / 8 % 2);
      of_x[i] = inputs + place_in_slab<kPacks>(slabs.start_of(tap / 3, tap % 3) + lane % 16, 2 * i + lane / 16);
    }
#pragma unroll 4
    for (int row = 0; row < slabs.length; row += 16) {
      uint4 a[kSquares];
      uint4 b[kSquares];
#pragma unroll
      for (int i = 0; i < kSquares; ++i)
        a[i] = load_transposed(of_dy[i] + row * kPacks), b[i] = load_transposed(of_x[i] + row * kPacks);
#pragma unroll
      for (int i = 0; i < kSquares * kSquares; ++i) {
        const uint4& columns = b[i % kSquares];
        multiply_add<T>(sums[i / kSquares][i % kSquares * 2], a[i / kSquares], {columns.x, columns.y});
        multiply_add<T>(sums[i / kSquares][i % kSquares * 2 + 1], a[i / kSquares], {columns.z, columns.w});
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kSquares * kPacks * 2; ++i) {
    const float* pair = sums[i / (2 * kPacks)][i / 2 % kPacks] + i % 2 * 2;
    const int filter = blockIdx.z * kSide + i / (2 * kPacks) * 16 + i % 2 * 8 + lane_row();
    const int channel = blockIdx.y * kSide + i / 2 % kPacks * 8 + lane_column() * 2;
    store_pack(slices + ((blockIdx.x * slabs.out + filter) * kTaps + tap) * slabs.in + channel,
               Floats<2>{pair[0], pair[1]});
  }
}

template <class T, int kSide>
ConvCandidate slab_candidate(ConvGeometry geometry, int blocks) {
  const auto planes = static_cast<int>(geometry.rows.stride * geometry.columns.stride);
  for (ConvAxis* axis : {&geometry.rows, &geometry.columns}) axis->length = axis->out_length();
  Slabs slabs{Positions(geometry), Divisor(geometry.columns.length), static_cast<int>(geometry.in_channels), static_cast<int>(geometry.out_channels), planes};
  constexpr int kRowBytes = kSide * sizeof(T);
  const int tiles = slabs.in / kSide * (slabs.out / kSide);
  const int longest = ((trial("TRY_KB") ? trial("TRY_KB") << 10 : kSlabBytes) / kRowBytes - planes * 2 * slabs.positions.halo) / (1 + planes) / 16 * 16;
  const int64_t share = ceil_div(slabs.positions.count, std::max(blocks / tiles, 1));
  slabs.length = static_cast<int>(round_up(ceil_div(share, ceil_div(share, longest)), 16));
  const int64_t count = std::min<int64_t>(ceil_div(slabs.positions.count, slabs.length), std::max(blocks / tiles, 1));
  auto* kernel = slab_gradient_kernel<T, kSide>;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSlabBytes),
             "preparing a kernel");
  const Grid grid{dim3(count, slabs.in / kSide, slabs.out / kSide), kTaps * kWarpSize,
                  static_cast<size_t>(slabs.length + planes * slabs.plane_length()) * kRowBytes};
  return {"Mezzo slabs, " + std::to_string(kSide) + " channels, " + std::to_string(blocks) + " blocks",
          [=](const ConvTask& task) {
            const WithSums result = task.new_result();
            const Tensor slices = Tensor::empty({count, result.values.numel()}, DType::kFloat32, task.device);
            launch(kernel, grid, slabs, task.x.data<T>(), task.dy.data<T>(), slices.data<float>());
            sum_rows(Cuda{}, slices, result.values);
            return result;
          }};
}

}  // namespace

ConvCandidates slab_gradient_candidates(Cuda, const ConvTask& task) {
  const auto& [batch, rows, columns, in, out, groups] = task.geometry;
  const auto fits = [](const ConvAxis& axis) { return axis.filter == 3 && axis.padding == 1 && axis.length % axis.stride == 0; };
  if (task.pass != ConvPass::kWeightGradient || !Gather::supports(task) || !fits(rows) || !fits(columns) || rows.stride != columns.stride ||
      (in | out) % 16 != 0 || in * out > 64 * 64 || columns.length > 256 ||
      batch * (rows.length + 1) * (columns.length + 1) * std::max(in, out) >= int64_t{1} << 31)
    return {};
  ConvCandidates candidates;
  const int sms = cuda_context().sm_count;
  with_half_type(task.dtype, [&]<class T>(T) {
    for (const int blocks : trial("TRY_LIST") ? std::vector{sms, 2*sms, sms * 3 / 4} : std::vector{sms}) {
      if ((in | out) % 32 == 0) candidates.push_back(slab_candidate<T, 32>(task.geometry, blocks));
      candidates.push_back(slab_candidate<T, 16>(task.geometry, blocks));
    }
  });
  return candidates;
}

}  // namespace mezzo
