// Depthwise convolutions of stride 1 or 2. A thread takes one filter and a sliding window of columns, and walks down it
// with all that the filter still needs in registers. Sums are FP32 and round once.

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/conv/sliding_window.cuh"

namespace mezzo {
namespace {

constexpr int kWindowThreads = 4 * kWarpSize;

// A block has `lanes` filters, in as many windows as fit, over `band` rows of the output.
struct Planes {
  constexpr int filter_blocks() const { return (filters + lanes - 1) / lanes; }
  constexpr int windows_in_block() const { return kWindowThreads / lanes; }

  int images;
  int filters;
  int multiplier;  // so many neighbouring filters read one channel
  Plane in;
  Plane out;
  int top, left;  // of padding
  int across;     // windows
  int lanes;
  int band;
};

struct WindowPlace {
  __device__ __forceinline__ explicit WindowPlace(const Planes& of)
      : planes(of),
        lane(threadIdx.x % of.lanes),
        first_filter(blockIdx.x % of.filter_blocks() * of.lanes),
        first_row(blockIdx.y * of.band),
        end_row(min(first_row + of.band, of.out.rows)) {
    const int in_block = threadIdx.x / of.lanes;
    const int index = blockIdx.x / of.filter_blocks() * of.windows_in_block() + in_block;
    image = index / of.across;
    across = index % of.across;
    has_work = in_block < of.windows_in_block() && image < of.images && first_filter + lane < of.filters;
  }

  // In a tensor where `sharing` filters have one channel.
  template <int N, class T>
  __device__ __forceinline__ SlidingWindow<T, N> window(T* data, Plane plane, int sharing, int row, int end,
                                                        int column) const {
    return {data + (first_filter + lane) / sharing,
            plane,
            planes.filters / sharing,
            image,
            row,
            has_work ? end : 0,
            column};
  }

  const Planes& planes;
  int lane;
  int first_filter;
  int first_row;
  int end_row;
  int image;
  int across;
  bool has_work;
};

// The dgrad is a convolution with the filter turned round, of an input that has kUp - 1 zeros between its pixels.
template <int kSide, int kStrideOfFilter, int kUpsampling = 1>
struct Stencil {
  static constexpr int K = kSide;
  static constexpr int kStride = kStrideOfFilter;
  static constexpr int kUp = kUpsampling;
  static constexpr int kOutputs = kUp == 1 ? 7 : 8;
  static constexpr int kInputs = (kStride * (kOutputs - 1) + K - 1) / kUp + 1;
  static constexpr int kRows = (K - 1) / kStride + 1;  // of the output, that a row of the input meets
};

template <class T, int N>
__device__ __forceinline__ void take_row(SlidingWindow<const T, N>& window, float (&values)[N]) {
  Pack<T, 1> given[N];
  window.advance(given);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = widen(given[i])[0];
}

// Moves the sums up by the rows that are done, and adds the next kStride rows of the input.
template <class S, class T>
__device__ __forceinline__ void add_rows(SlidingWindow<const T, S::kInputs>& inputs, const float (&taps)[S::K * S::K],
                                         float (&sums)[S::kRows][S::kOutputs]) {
#pragma unroll
  for (int phase = 0; phase < S::kStride; ++phase) {
    float row[S::kInputs];
    take_row(inputs, row);
#pragma unroll
    for (int r = 0; r < S::kRows; ++r) {
      const int filter_row = S::kStride * (S::kRows - 1 - r) + phase;
#pragma unroll
      for (int t = 0; t < S::K && filter_row < S::K; ++t) {
#pragma unroll
        for (int c = 0; c < S::kOutputs; ++c) {
          if (phase == 0 && t == 0) sums[r][c] = r + S::kUp < S::kRows ? sums[(r + S::kUp) % S::kRows][c] : 0;
          if (const int column = S::kStride * c + t; column % S::kUp == 0)
            sums[r][c] = fmaf(row[column / S::kUp], taps[filter_row * S::K + t], sums[r][c]);
        }
      }
    }
  }
}

template <class T, class S>
__global__ void __launch_bounds__(kWindowThreads, 3)
    depthwise_kernel(const __grid_constant__ Planes planes, const T* x, const T* weight, bool turned, T* out) {
  constexpr int kTaps = S::K * S::K;
  __shared__ float filters[kWarpSize * kTaps];
  const WindowPlace own(planes);
  const int sharing = turned ? planes.multiplier : 1;  // of the output
  const int column = own.across * S::kOutputs - planes.left % S::kUp;
  int in_row = max((S::kStride * own.first_row - planes.top + S::kUp - 1) / S::kUp, -(planes.top % S::kStride));
  auto inputs = own.window<S::kInputs>(x, planes.in, planes.multiplier / sharing, in_row, planes.in.rows,
                                       (S::kStride * column - planes.left) / S::kUp);
  auto outputs = own.window<S::kOutputs>(out, planes.out, sharing, own.first_row,
                                         own.lane % sharing == 0 ? own.end_row : 0, column);
  await_inputs();
  inputs.fetch();
  const int first = own.first_filter * kTaps;
  for (int i = threadIdx.x; i < kWarpSize * kTaps; i += kWindowThreads)
    filters[i] = first + i < planes.filters * kTaps ? static_cast<float>(weight[first + i]) : 0;
  __syncthreads();
  float taps[kTaps];
#pragma unroll
  for (int i = 0; i < kTaps; ++i) taps[i] = filters[own.lane * kTaps + (turned ? kTaps - 1 - i : i)];

  // sums[r] belongs to output row `done + r`.
  float sums[S::kRows][S::kOutputs] = {};
#pragma unroll 1
  for (int done = (S::kUp * in_row + planes.top) / S::kStride - (S::kRows - 1); done < own.end_row;
       in_row += S::kStride, done += S::kUp) {
    if (in_row < planes.in.rows) {
      add_rows<S>(inputs, taps, sums);
    } else {
#pragma unroll
      for (int i = 0; i < S::kRows * S::kOutputs; ++i) {
        const int r = i / S::kOutputs + S::kUp;
        sums[r - S::kUp][i % S::kOutputs] = r < S::kRows ? sums[r % S::kRows][i % S::kOutputs] : 0;
      }
    }
#pragma unroll
    for (int r = 0; r < S::kUp; ++r) {
      if (done + r < own.first_row) continue;
      Pack<T, 1> results[S::kOutputs] = {};
      if (r < S::kRows) {
        if (sharing == 2) {
#pragma unroll
          for (float& sum : sums[r % S::kRows]) sum += __shfl_xor_sync(kFullWarp, sum, 1);
        }
#pragma unroll
        for (int c = 0; c < S::kOutputs; ++c) results[c] = {static_cast<T>(sums[r % S::kRows][c])};
      }
      outputs.store(results, [](int) {});
    }
  }
}

template <class T, class S>
__global__ void __launch_bounds__(kWindowThreads, 3)
    depthwise_weight_kernel(const __grid_constant__ Planes planes, const T* x, const T* dy, float* parts) {
  constexpr int kTaps = S::K * S::K;
  __shared__ float of_thread[kWindowThreads * kTaps];
  const WindowPlace own(planes);
  const int column = own.across * S::kOutputs;
  const int top = S::kStride * own.first_row - planes.top;
  const int bottom = min(S::kStride * (own.end_row - 1) - planes.top + S::K, planes.in.rows);
  auto inputs =
      own.window<S::kInputs>(x, planes.in, planes.multiplier, max(top, 0), bottom, S::kStride * column - planes.left);
  auto gradients = own.window<S::kOutputs>(dy, planes.out, 1, own.first_row, own.end_row, column);
  // window[r] is the row of dy that meets the next row of x at the filter's row kStride * r.
  float window[S::kRows][S::kOutputs] = {};
  float totals[kTaps] = {};
  await_inputs();
  inputs.fetch();
  gradients.fetch();
#pragma unroll 1
  for (int in_row = top; in_row < bottom; in_row += S::kStride) {
#pragma unroll
    for (int i = S::kRows * S::kOutputs - 1; i >= S::kOutputs; --i)
      window[i / S::kOutputs][i % S::kOutputs] = window[i / S::kOutputs - 1][i % S::kOutputs];
    take_row(gradients, window[0]);
#pragma unroll
    for (int phase = 0; phase < S::kStride; ++phase) {
      if (in_row + phase < 0) continue;
      float row[S::kInputs];
      take_row(inputs, row);
#pragma unroll
      for (int c = 0; c < S::kOutputs; ++c) {
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          if (tap / S::K % S::kStride == phase)
            totals[tap] = fmaf(window[tap / S::K / S::kStride][c], row[S::kStride * c + tap % S::K], totals[tap]);
        }
      }
    }
  }
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) of_thread[threadIdx.x * kTaps + tap] = totals[tap];
  __syncthreads();
  const int first = own.first_filter * kTaps;
  const int all = planes.filters * kTaps;
  const int64_t part = int64_t{blockIdx.x / planes.filter_blocks()} * gridDim.y + blockIdx.y;
  for (int i = threadIdx.x; i < planes.lanes * kTaps && first + i < all; i += kWindowThreads) {
    float total = 0;
#pragma unroll 4
    for (int k = 0; k < planes.windows_in_block(); ++k) total += of_thread[k * planes.lanes * kTaps + i];
    parts[part * all + first + i] = total;
  }
}

// Fills in how the blocks share the work.
template <class S>
Grid share_out(Planes& planes) {
  planes.across = static_cast<int>(ceil_div(planes.out.columns + planes.left % S::kUp, S::kOutputs));
  const int64_t few = ceil_div(planes.filters, ceil_div(planes.filters, kWarpSize));
  planes.lanes = planes.filters > 2 * kWarpSize ? kWarpSize : static_cast<int>(round_up(few, planes.multiplier));
  const int64_t blocks =
      ceil_div(int64_t{planes.images} * planes.across, planes.windows_in_block()) * planes.filter_blocks();
  // A small filter needs more warps to hide its loads. Each band reads its neighbours' rows again.
  const int64_t bands =
      std::min<int64_t>(48 / std::max(S::K, 3) * cuda_context().sm_count / blocks, planes.out.rows / (2 * S::K));
  planes.band = static_cast<int>(round_up(ceil_div(planes.out.rows, std::max<int64_t>(bands, 1)), S::kUp));
  return {dim3(blocks, ceil_div(planes.out.rows, planes.band)), kWindowThreads};
}

template <class T, int K, int kStride>
WithSums run_depthwise(const ConvTask& task) {
  const auto& [batch, rows, columns, in, out, groups] = task.geometry;
  const auto narrowed = [](int64_t size) { return static_cast<int>(size); };
  Planes planes{narrowed(batch),
                narrowed(out),
                narrowed(out / in),
                {narrowed(rows.length), narrowed(columns.length)},
                {narrowed(rows.out_length()), narrowed(columns.out_length())},
                narrowed(rows.padding),
                narrowed(columns.padding)};
  const Tensor result = task.new_result().values;
  const auto slide = [&]<class S>(S, const Tensor& input, bool turned) {
    const Grid grid = share_out<S>(planes);
    launch(depthwise_kernel<T, S>, grid, planes, input.data<T>(), task.weight.data<T>(), turned, result.data<T>());
  };
  if (task.pass == ConvPass::kForward) {
    slide(Stencil<K, kStride>(), task.x, false);
  } else if (task.pass == ConvPass::kInputGradient) {
    std::swap(planes.in, planes.out);
    planes.top = K - 1 - planes.top;
    planes.left = K - 1 - planes.left;
    slide(Stencil<K, 1, kStride>(), task.dy, true);
  } else {
    const Grid grid = share_out<Stencil<K, kStride>>(planes);
    const int64_t count = int64_t{grid.blocks.x / planes.filter_blocks()} * grid.blocks.y;
    const Tensor parts = Tensor::empty({count, result.numel()}, DType::kFloat32, task.device);
    launch(depthwise_weight_kernel<T, Stencil<K, kStride>>, grid, planes, task.x.data<T>(), task.dy.data<T>(),
           parts.data<float>());
    sum_rows(Cuda{}, parts, result);
  }
  return {result};
}

}  // namespace

ConvCandidates depthwise_candidates(Cuda, const ConvTask& task) {
  const auto& [batch, rows, columns, in, out, groups] = task.geometry;
  const int64_t side = rows.filter;
  const int64_t stride = rows.stride;
  const auto fits = [&](const ConvAxis& axis) {
    return axis.filter == side && axis.stride == stride && axis.dilation == 1 && axis.padding < side;
  };
  if (task.with_sums || !is_half(task.dtype) || in != groups || out > 2 * groups || !fits(rows) || !fits(columns) ||
      stride > 2 || side % 2 == 0 || side > 7 ||
      batch * (columns.length + side) * (out + kWarpSize) >= int64_t{1} << 31)
    return {};
  ConvCandidate candidate{"Mezzo's depthwise sliding windows" + std::string(kOnCudaCores)};
  with_half_type(task.dtype, [&]<class T>(T) {
    const auto of_side = [&]<int K>(Int<K>) { return stride == 1 ? run_depthwise<T, K, 1> : run_depthwise<T, K, 2>; };
    candidate.run = std::array{of_side(Int<1>()), of_side(Int<3>()), of_side(Int<5>()), of_side(Int<7>())}[side / 2];
  });
  return {candidate};
}

}  // namespace mezzo
