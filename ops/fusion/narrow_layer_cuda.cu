// dx = dy * w and dw = transpose(dy) * x in one pass over dy, which goes from memory straight to mma's registers.
// A warp walks down 64 columns. Blocks write FP32 partial sums of both, which round once they are added up.

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/ops/fusion/narrow_layer.h"
#include "mezzo/ops/matmul/mma.cuh"
#include "mezzo/ops/matmul/routes.h"

namespace mezzo {
namespace {

constexpr int kMostInputs = 16;
constexpr int kChunk = 4 * kPackSize;  // of columns, of which each lane of a quad loads one pack
constexpr int kChunks = 2;
constexpr int kNarrowWarps = kBlockThreads / kWarpSize;
constexpr int kNarrowColumns = kNarrowWarps * kChunks * kChunk;
constexpr int kRoundRows = 32;

// All are 16-bit.
struct NarrowLayer {
  const uint16_t* dy;
  const uint16_t* x;
  const uint16_t* w;
  int rows;
  int in;
  int out;
  int rows_per_block;
  float* parts_of_dx;
  float* parts_of_dw;
};

// Of an 8x8 matrix, of which each lane has two neighbours in a row.
__device__ __forceinline__ uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 2) narrow_layer_kernel(const __grid_constant__ NarrowLayer layer) {
  __shared__ float2 of_warp[2][kNarrowWarps][kRoundRows][kMostInputs / 2];
  const int warp = threadIdx.x / kWarpSize;
  const int left = blockIdx.x * kNarrowColumns + warp * kChunks * kChunk;
  const auto column_of = [&](int chunk) { return left + chunk * kChunk + lane_column() * kPackSize; };
  const int begin = blockIdx.y * layer.rows_per_block;
  const int end = min(begin + layer.rows_per_block, layer.rows);
  await_inputs();

  // The summed axis may be in any order, so it is in that of the packs.
  uint32_t weights[kChunks][4][2];
#pragma unroll
  for (int i = 0; i < kChunks * 8; ++i) {
    const int column = column_of(i / 8) + i / 2 % 4 * 2;
    const int input = i % 2 * 8 + lane_row();
    const uint16_t* from = layer.w + int64_t{column} * layer.in + input;
    weights[i / 8][i / 2 % 4][i % 2] = column < layer.out && input < layer.in ? from[0] | from[layer.in] << 16 : 0;
  }

  float dw[kChunks][4][4] = {};
  for (int top = begin, round = 0; top < end; top += kRoundRows, round ^= 1) {
    uint4 packs[kRoundRows / 8][kChunks];
    uint32_t inputs[kRoundRows / 8][2];
#pragma unroll
    for (int i = 0; i < kRoundRows / 8; ++i) {
      const int64_t row = top + i * 8 + lane_row();
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const auto* from = reinterpret_cast<const uint4*>(layer.dy + row * layer.out + column_of(chunk));
        packs[i][chunk] = row < end && column_of(chunk) < layer.out ? *from : uint4{};
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto* from = reinterpret_cast<const uint32_t*>(layer.x + row * layer.in + half * 8);
        inputs[i][half] = row < end && half * 8 < layer.in ? from[lane_column()] : 0;
      }
    }
    if (const int64_t next = top + kRoundRows + threadIdx.x % kWarpSize; next < end && left < layer.out)
      prefetch_line(layer.dy + next * layer.out + left);

#pragma unroll
    for (int i = 0; i < kRoundRows / 8; i += 2) {
      const uint4 x{transposed(inputs[i][0]), transposed(inputs[i][1]), transposed(inputs[i + 1][0]),
                    transposed(inputs[i + 1][1])};
      float dx[2][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const auto* upper = reinterpret_cast<const uint32_t*>(&packs[i][chunk]);
        const auto* lower = reinterpret_cast<const uint32_t*>(&packs[i + 1][chunk]);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          multiply_add<T>(dw[chunk][j], x, {transposed(upper[j]), transposed(lower[j])});
          const int word = j / 2 * 2;
          multiply_add<T>(dx[j % 2], {upper[word], lower[word], upper[word + 1], lower[word + 1]},
                          {weights[chunk][word][j % 2], weights[chunk][word + 1][j % 2]});
        }
      }
#pragma unroll
      for (int k = 0; k < 4; ++k)
        of_warp[round][warp][(i + k % 2) * 8 + lane_row()][k / 2 * 4 + lane_column()] = {dx[k / 2][k % 2 * 2],
                                                                                         dx[k / 2][k % 2 * 2 + 1]};
    }
    __syncthreads();
    const int row = threadIdx.x / 8;
    const int pair = threadIdx.x % 8;
    float2 sum{};
    for (const auto& own : of_warp[round]) sum = {sum.x + own[row][pair].x, sum.y + own[row][pair].y};
    if (top + row < end && 2 * pair < layer.in)
      reinterpret_cast<float2*>(layer.parts_of_dx + (int64_t{blockIdx.x} * layer.rows + top + row) * layer.in)[pair] =
          sum;
  }

#pragma unroll
  for (int i = 0; i < kChunks * 16; ++i) {
    const int column = column_of(i / 16) + i / 4 % 4 * 2 + i % 2;
    const int input = i / 2 % 2 * 8 + lane_row();
    if (column < layer.out && input < layer.in)
      layer.parts_of_dw[(int64_t{blockIdx.y} * layer.out + column) * layer.in + input] = dw[i / 16][i / 4 % 4][i % 4];
  }
}

}  // namespace

bool has_narrow_layer_kernel(Cuda, const LinearGradientsCall& call) {
  const auto& [rows, in, out, tf32] = call.sizes;
  return has_mma() && in <= kMostInputs && in % 8 == 0 && out % kPackSize == 0 && std::max(rows, out) < 1 << 30;
}

std::pair<Tensor, Tensor> narrow_layer_gradients(Cuda cuda, const LinearGradientsCall& call) {
  const auto& [rows, in, out, tf32] = call.sizes;
  const Device device = call.dy.device();
  const int64_t across = ceil_div(out, kNarrowColumns);
  // With fewer rows, a block's partial sums would be a large share of what it reads.
  constexpr int64_t kLeastRows = 4 * kRoundRows;
  const int64_t share = ceil_div(rows, std::max<int64_t>(2 * cuda_context().sm_count / across, 1));
  const int64_t rows_per_block = std::max(round_up(share, kRoundRows), kLeastRows);
  const int64_t down = ceil_div(rows, rows_per_block);
  const Tensor parts_of_dx = Tensor::empty({across, rows, in}, DType::kFloat32, device);
  const Tensor parts_of_dw = Tensor::empty({down, out, in}, DType::kFloat32, device);
  const auto halves = [](const Tensor& x) { return static_cast<const uint16_t*>(x.data()); };
  with_half_type(call.dy.dtype(), [&]<class T>(T) {
    launch(narrow_layer_kernel<T>, {dim3(across, down)},
           NarrowLayer{halves(call.dy), halves(call.x), halves(call.w), static_cast<int>(rows), static_cast<int>(in),
                       static_cast<int>(out), static_cast<int>(rows_per_block), parts_of_dx.data<float>(),
                       parts_of_dw.data<float>()});
  });
  if (WorkWatcher* watcher = thread_context().watcher)
    watcher->note(
        {2 * call.sizes.forward().flops(), math_of(call.dy.dtype(), false), true, "Mezzo's kernel for narrow layers"});
  const Tensor dx = Tensor::empty({rows, in}, call.dy.dtype(), device);
  const Tensor dw = empty_like(call.w);
  sum_rows(cuda, {{parts_of_dx, dx}, {parts_of_dw, dw}});
  return {dx, dw};
}

}  // namespace mezzo
