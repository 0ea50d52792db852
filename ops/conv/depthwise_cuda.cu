// Depthwise convolutions of stride 1. A thread takes one channel of a sliding window of columns, and walks down it with
// all that the filter still needs in registers. Sums are FP32 and round once.

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/conv/sliding_window.cuh"

namespace mezzo {
namespace {

constexpr int kStrip = 7;
constexpr int kStripsInBlock = 4;
constexpr int kStripThreads = kStripsInBlock * kWarpSize;

struct Planes {
  int images;
  int channels;
  Plane in;
  Plane out;
  int top, left;  // of padding

  constexpr int strips_across() const { return (out.columns + kStrip - 1) / kStrip; }
  constexpr int channel_blocks() const { return (channels + kWarpSize - 1) / kWarpSize; }
  int64_t parts() const { return ceil_div(int64_t{images} * strips_across(), kStripsInBlock); }
};

// This thread's, from the top of the image. It starts `shift` columns to the left.
template <int N, class T>
__device__ __forceinline__ SlidingWindow<T, N> own_strip(T* data, const Planes& planes, Plane plane, int shift) {
  const int strip = blockIdx.x / planes.channel_blocks() * kStripsInBlock + threadIdx.x / kWarpSize;
  const int channel = blockIdx.x % planes.channel_blocks() * kWarpSize + threadIdx.x % kWarpSize;
  const int image = strip / planes.strips_across();
  const bool has_work = image < planes.images && channel < planes.channels;
  return {data + channel,
          plane,
          planes.channels,
          image,
          0,
          has_work ? plane.rows : 0,
          strip % planes.strips_across() * kStrip - shift};
}

template <class T, int N>
__device__ __forceinline__ void take_row(SlidingWindow<const T, N>& strip, float (&values)[N]) {
  Pack<T, 1> given[N];
  strip.advance(given);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = widen(given[i])[0];
}

// The dgrad is the same with the filter turned round.
template <class T, int K>
__global__ void __launch_bounds__(kStripThreads, 3)
    depthwise_kernel(const __grid_constant__ Planes planes, const T* x, const T* weight, bool turned, T* out) {
  __shared__ float filters[kWarpSize * K * K];
  auto inputs = own_strip<kStrip + K - 1>(x, planes, planes.in, planes.left);
  auto outputs = own_strip<kStrip>(out, planes, planes.out, 0);
  float row[kStrip + K - 1];
  await_inputs();
  inputs.fetch();
  const int first = blockIdx.x % planes.channel_blocks() * kWarpSize * K * K;
  for (int i = threadIdx.x; i < kWarpSize * K * K; i += kStripThreads)
    filters[i] = first + i < planes.channels * K * K ? static_cast<float>(weight[first + i]) : 0;
  __syncthreads();
  float taps[K * K];
#pragma unroll
  for (int i = 0; i < K * K; ++i) taps[i] = filters[threadIdx.x % kWarpSize * K * K + (turned ? K * K - 1 - i : i)];

  // sums[r] belongs to output row `done + r`.
  float sums[K][kStrip] = {};
#pragma unroll 1
  for (int in_row = 0, done = planes.top - (K - 1); done < planes.out.rows; ++in_row, ++done) {
    if (in_row < planes.in.rows) {
      take_row(inputs, row);
#pragma unroll
      for (int r = 0; r < K; ++r) {
#pragma unroll
        for (int t = 0; t < K; ++t) {
#pragma unroll
          for (int c = 0; c < kStrip; ++c)
            sums[r][c] = fmaf(row[c + t], taps[(K - 1 - r) * K + t],
                              t > 0       ? sums[r][c]
                              : r + 1 < K ? sums[(r + 1) % K][c]
                                          : 0);
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < (K - 1) * kStrip; ++i) sums[i / kStrip][i % kStrip] = sums[i / kStrip + 1][i % kStrip];
    }
    Pack<T, 1> results[kStrip];
#pragma unroll
    for (int c = 0; c < kStrip; ++c) results[c] = {static_cast<T>(sums[0][c])};
    if (done >= 0) outputs.store(results, [](int) {});
  }
}

template <class T, int K>
__global__ void __launch_bounds__(kStripThreads, 3)
    depthwise_weight_kernel(const __grid_constant__ Planes planes, const T* x, const T* dy, float* parts) {
  __shared__ float of_strip[kStripsInBlock][kWarpSize * K * K];
  auto inputs = own_strip<kStrip + K - 1>(x, planes, planes.in, planes.left);
  auto gradients = own_strip<kStrip>(dy, planes, planes.out, 0);
  float row[kStrip + K - 1];
  // window[t] is the row of dy that meets this row of x at the filter's row t.
  float window[K][kStrip] = {};
  float totals[K * K] = {};
  await_inputs();
  inputs.fetch();
  gradients.fetch();
#pragma unroll 1
  for (int in_row = -planes.top; in_row < planes.in.rows; ++in_row) {
#pragma unroll
    for (int i = K * kStrip - 1; i >= kStrip; --i) window[i / kStrip][i % kStrip] = window[i / kStrip - 1][i % kStrip];
    take_row(gradients, window[0]);
    if (in_row < 0) continue;
    take_row(inputs, row);
#pragma unroll
    for (int c = 0; c < kStrip; ++c) {
#pragma unroll
      for (int tap = 0; tap < K * K; ++tap) totals[tap] = fmaf(window[tap / K][c], row[c + tap % K], totals[tap]);
    }
  }
#pragma unroll
  for (int tap = 0; tap < K * K; ++tap)
    of_strip[threadIdx.x / kWarpSize][threadIdx.x % kWarpSize * K * K + tap] = totals[tap];
  __syncthreads();
  const int first = blockIdx.x % planes.channel_blocks() * kWarpSize * K * K;
  const int all = planes.channels * K * K;
  for (int i = threadIdx.x; i < kWarpSize * K * K && first + i < all; i += kStripThreads) {
    float total = 0;
    for (const auto& strip : of_strip) total += strip[i];
    parts[int64_t{blockIdx.x / planes.channel_blocks()} * all + first + i] = total;
  }
}

template <class T, int K>
WithSums run_depthwise(const ConvTask& task) {
  const auto& [batch, rows, columns, in, out, groups] = task.geometry;
  const auto narrowed = [](int64_t size) { return static_cast<int>(size); };
  Planes planes{narrowed(batch),
                narrowed(in),
                {narrowed(rows.length), narrowed(columns.length)},
                {narrowed(rows.out_length()), narrowed(columns.out_length())},
                narrowed(rows.padding),
                narrowed(columns.padding)};
  const bool turned = task.pass == ConvPass::kInputGradient;
  if (turned) planes = {planes.images, planes.channels, planes.out, planes.in, K - 1 - planes.top, K - 1 - planes.left};
  const Grid grid{static_cast<unsigned>(planes.parts() * planes.channel_blocks()), kStripThreads};
  const Tensor result = task.new_result().values;
  if (task.pass == ConvPass::kWeightGradient) {
    const Tensor parts = Tensor::empty({planes.parts(), result.numel()}, DType::kFloat32, task.device);
    launch(depthwise_weight_kernel<T, K>, grid, planes, task.x.data<T>(), task.dy.data<T>(), parts.data<float>());
    sum_rows(Cuda{}, parts, result);
  } else {
    launch(depthwise_kernel<T, K>, grid, planes, (turned ? task.dy : task.x).data<T>(), task.weight.data<T>(), turned,
           result.data<T>());
  }
  return {result};
}

}  // namespace

ConvCandidates depthwise_candidates(Cuda, const ConvTask& task) {
  const auto& [batch, rows, columns, in, out, groups] = task.geometry;
  const int64_t side = rows.filter;
  const auto fits = [side](const ConvAxis& axis) {
    return axis.filter == side && axis.stride == 1 && axis.dilation == 1 && axis.padding < side;
  };
  if (task.with_sums || !is_half(task.dtype) || in != groups || out != groups || !fits(rows) || !fits(columns) ||
      (side != 3 && side != 5 && side != 7) || batch * (columns.length + side) * (in + kWarpSize) >= int64_t{1} << 31)
    return {};
  ConvCandidate candidate{"Mezzo's depthwise sliding windows" + std::string(kOnCudaCores)};
  with_half_type(task.dtype, [&]<class T>(T) {
    candidate.run = side == 3 ? run_depthwise<T, 3> : side == 5 ? run_depthwise<T, 5> : run_depthwise<T, 7>;
  });
  return {candidate};
}

}  // namespace mezzo
