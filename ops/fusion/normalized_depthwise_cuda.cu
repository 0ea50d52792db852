// A thread takes a channel or two of a sliding window of columns, and walks down it with all that the filter still
// needs in registers. Backward, one window of dy serves both gradients. Values round wherever the separate ops would
// store.

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/ops/batch_norm/norm_packs.cuh"
#include "mezzo/ops/conv/sliding_window.cuh"
#include "mezzo/ops/fusion/normalized_depthwise.h"

namespace mezzo {
namespace {

constexpr int kThreads = 128;

// Some rows of a sliding window of columns.
struct Piece {
  int image;
  int top;
  int bottom;
  int strip;
};

// Deals pieces out to threads. threadIdx.x and a part of blockIdx.x pick the channels, which a thread keeps to.
class Pieces {
 public:
  Pieces(const Tensor& x, int64_t rows, int64_t strips, int channels_in_thread, int blocks_per_sm)
      : channels(static_cast<int>(x.size(3))),
        rows_(static_cast<int>(rows)),
        strips_(static_cast<int>(strips)),
        across_(static_cast<int>(ceil_div(channels, kWarpSize * channels_in_thread))),
        in_block_(static_cast<int>(round_up(ceil_div(channels, across_), kPackSize))),
        threads_(in_block_ / channels_in_thread, kThreads / (in_block_ / channels_in_thread)) {
    // A piece reads some rows of its neighbours again, so pieces are cut only as far as that evens out the rounds.
    constexpr int kShortest = 7;
    constexpr int kRowsToStart = 3;
    const int64_t most_parts = std::max(blocks_per_sm * cuda_context().sm_count / across_, 1);
    int64_t least_cost = std::numeric_limits<int64_t>::max();
    for (int64_t cuts = 1; cuts == 1 || rows / cuts >= kShortest; cuts *= 2) {
      const int64_t height = ceil_div(rows, cuts);
      const int64_t count = x.size(0) * ceil_div(rows, height) * strips;
      const int64_t rounds = ceil_div(count, most_parts * threads_.y);
      if (rounds * (height + kRowsToStart) >= least_cost) continue;
      least_cost = rounds * (height + kRowsToStart);
      height_ = static_cast<int>(height);
      count_ = static_cast<int>(count);
      parts = static_cast<int>(ceil_div(count, rounds * threads_.y));
    }
  }

  Grid grid() const { return {static_cast<unsigned>(parts * across_), threads_}; }
  __device__ int first_channel() const { return blockIdx.x % across_ * in_block_; }
  __device__ int part() const { return blockIdx.x / across_; }

  template <class Work>
  __device__ __forceinline__ void each(Work work) const {
    const int cuts = (rows_ + height_ - 1) / height_;
#pragma unroll 1
    for (int i = part() * blockDim.y + threadIdx.y; i < count_; i += parts * blockDim.y) {
      const int top = i / strips_ % cuts * height_;
      work(Piece{i / strips_ / cuts, top, min(top + height_, rows_), i % strips_});
    }
  }

  // Adds up, in a fixed order, the kEach values that the block's threads have for each of their channels. `row` has
  // them for all channels.
  template <int kEach, int N>
  __device__ __forceinline__ void store_sums(const float (&own)[N], float* shared, float* row) const {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) shared[thread * N + i] = own[i];
    __syncthreads();
    for (int i = thread; i < min(in_block_, channels - first_channel()) * kEach; i += blockDim.x * blockDim.y) {
      float total = 0;
      for (unsigned level = 0; level < blockDim.y; ++level) total += shared[level * blockDim.x * N + i];
      row[first_channel() * kEach + i] = total;
    }
  }

  int channels;
  int parts = 0;  // how many blocks share each channel

 private:
  int rows_;
  int strips_;
  int across_;
  int in_block_;  // channels
  dim3 threads_;
  int height_ = 0;
  int count_ = 0;
};

template <class T>
struct Problem {
  Pieces pieces;
  Plane in;
  Plane out;
  Op activation;
  const T* x;
  const float* coefficients;
  const T* weight;
  const T* dy;
  T* result;
  float* partial_sums;
  float* parts_of_weight;
  OverflowFlag flag;
};

// What a thread keeps for its V channels.
template <class T, int K, int V>
struct Channels {
  __device__ __forceinline__ Channels(const Problem<T>& problem, int first)
      : norm(problem.coefficients, problem.pieces.channels, first) {
#pragma unroll
    for (int i = 0; i < V * K * K; ++i) taps[i] = static_cast<float>(problem.weight[first * K * K + i]);
  }

  __device__ __forceinline__ Floats<V> normalized_if(bool is_inside, const Pack<T, V>& x) const {
    return is_inside ? norm.apply(x) : Floats<V>{};
  }

  NormPack<V> norm;
  float taps[V * K * K];
};

// Two channels to a thread halve the loads, where there are registers for them.
constexpr int channels_in_thread(int side) { return side == 3 ? 2 : 1; }
// Common widths are multiples of 7. Backward, a window must also be whole strides.
constexpr int kOutputsInStrip = 7;
constexpr int inputs_in_strip(int stride) { return stride == 1 ? 7 : 8; }
constexpr int resident_blocks(int stride, bool backward) { return backward || stride == 2 ? 3 : 4; }

// Each turn reads the last S rows that one row of outputs needs.
template <class T, int K, int S, int V>
__device__ __forceinline__ void convolve_piece(const Problem<T>& problem, const Piece& piece, int channel,
                                               const Channels<T, K, V>& own, SumsPack<V>& moments, float& tainted) {
  constexpr int kInputs = (kOutputsInStrip - 1) * S + K;
  constexpr int kOpen = (K + S - 1) / S;
  constexpr int kLead = K - S - K / 2;
  const int channels = problem.pieces.channels;
  const int first = max(piece.top - (kOpen - 1), -(K / 2 / S));
  SlidingWindow<const T, kInputs, V> inputs(problem.x + channel, problem.in, channels, piece.image, first * S + kLead,
                                            piece.bottom * S + kLead, piece.strip * kOutputsInStrip * S - K / 2);
  SlidingWindow<T, kOutputsInStrip, V> outputs(problem.result + channel, problem.out, channels, piece.image, piece.top,
                                               piece.bottom, piece.strip * kOutputsInStrip);
  inputs.fetch();
  // sums[m] belongs to output row `row + m`.
  Floats<V> sums[kOpen][kOutputsInStrip] = {};
#pragma unroll 1
  for (int row = first; row < piece.bottom; ++row) {
#pragma unroll
    for (int s = 0; s < S; ++s) {
      Pack<T, V> given[kInputs];
      const unsigned present = inputs.advance(given);
      if (present == 0) continue;
      Floats<V> values[kInputs];
#pragma unroll
      for (int i = 0; i < kInputs; ++i) values[i] = own.normalized_if((present >> i & 1) != 0, given[i]);
      with_norm_activation(problem.activation, [&](auto function) {
#pragma unroll
        for (int i = 0; i < kInputs * V; ++i) {
          tainted = fmaf(values[i / V][i % V], 0, tainted);
          function(values[i / V][i % V]);
        }
      });
#pragma unroll
      for (int i = 0; i < kInputs; ++i) values[i] = widen(narrow<T>(values[i]));
#pragma unroll
      for (int m = 0; m < kOpen; ++m) {
        const int r = K - S + s - m * S;
#pragma unroll
        for (int t = 0; t < K; ++t) {
#pragma unroll
          for (int i = 0; i < kOutputsInStrip * V; ++i) {
            float& sum = sums[m][i / V][i % V];
            if (r >= 0) sum = fmaf(values[i / V * S + t][i % V], own.taps[(i % V * K + r) * K + t], sum);
          }
        }
      }
    }
    Pack<T, V> done[kOutputsInStrip];
#pragma unroll
    for (int c = 0; c < kOutputsInStrip; ++c) {
      done[c] = narrow<T>(sums[0][c]);
#pragma unroll
      for (int m = 0; m < kOpen; ++m) sums[m][c] = m + 1 < kOpen ? sums[(m + 1) % kOpen][c] : Floats<V>{};
    }
    if (row >= piece.top) outputs.store(done, [&](int c) { moments.add_moments(widen(done[c])); });
  }
}

// Each turn takes S rows of inputs, and one more row of dy.
template <class T, int K, int S, int V>
__device__ __forceinline__ void send_piece_back(const Problem<T>& problem, const Piece& piece, int channel,
                                                const Channels<T, K, V>& own, SumsPack<V>& sums,
                                                float (&of_taps)[V * K * K]) {
  constexpr int kInputs = inputs_in_strip(S);
  constexpr int kBefore = K / 2 / S;
  constexpr int kRows = kBefore + (S - 1 + K / 2) / S + 1;
  constexpr int kColumns = kBefore + (kInputs - 1 + K / 2) / S + 1;
  const int channels = problem.pieces.channels;
  const auto strip_in = [&]<class U>(U* data) {
    return SlidingWindow<U, kInputs, V>(data + channel, problem.in, channels, piece.image, piece.top * S,
                                        piece.bottom * S, piece.strip * kInputs);
  };
  auto inputs = strip_in(problem.x);
  auto results = strip_in(problem.result);
  SlidingWindow<const T, kColumns, V> gradients(problem.dy + channel, problem.out, channels, piece.image,
                                                piece.top - kBefore, piece.bottom - kBefore + kRows - 1,
                                                piece.strip * kInputs / S - kBefore);
  gradients.fetch();
  inputs.fetch();
  // window[m] is row `turn - kBefore + m` of dy.
  Floats<V> window[kRows][kColumns] = {};
#pragma unroll 1
  for (int turn = piece.top - (kRows - 1); turn < piece.bottom; ++turn) {
    Pack<T, V> newest[kColumns];
    gradients.advance(newest);
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) {
      const int m = i / kColumns;
      window[m][i % kColumns] = m + 1 < kRows ? window[(m + 1) % kRows][i % kColumns] : widen(newest[i % kColumns]);
    }
    if (turn < piece.top) continue;
#pragma unroll
    for (int s = 0; s < S; ++s) {
      Pack<T, V> given[kInputs];
      const unsigned present = inputs.advance(given);
      // Calls work(gradient, tap, v) for each of dy's elements that the input in column c has reached.
      const auto each_tap = [&](int c, auto work) {
#pragma unroll
        for (int tap = 0; tap < V * K * K; ++tap) {
          const int down = s + K / 2 - tap / K % K;
          const int across = c + K / 2 - tap % K;
          if (down % S == 0 && across % S == 0)
            work(window[down / S + kBefore][across / S + kBefore][tap / (K * K)], tap, tap / (K * K));
        }
      };
      Floats<V> values[kInputs];
      Floats<V> g[kInputs] = {};
#pragma unroll
      for (int c = 0; c < kInputs; ++c) {
        each_tap(c, [&](float dy, int tap, int v) { g[c][v] = fmaf(dy, own.taps[tap], g[c][v]); });
        g[c] = widen(narrow<T>(g[c]));
        values[c] = own.normalized_if((present >> c & 1) != 0, given[c]);
      }
      with_norm_activation(problem.activation, [&](auto function) {
#pragma unroll
        for (int i = 0; i < kInputs * V; ++i) g[i / V][i % V] *= function(values[i / V][i % V]);
      });
      Pack<T, V> gated[kInputs];
#pragma unroll
      for (int c = 0; c < kInputs; ++c) {
        const Floats<V> activated = widen(narrow<T>(values[c]));
        each_tap(c, [&](float dy, int tap, int v) { of_taps[tap] = fmaf(dy, activated[v], of_taps[tap]); });
        gated[c] = narrow<T>(g[c]);
      }
      results.store(gated, [&](int c) {
#pragma unroll
        for (int v = 0; v < V; ++v) sums.add(v, widen(gated[c])[v], widen(given[c])[v] - own.norm.mean[v]);
      });
    }
  }
}

template <class T, int K, int S, bool kBackward>
__global__ void __launch_bounds__(kThreads, resident_blocks(S, kBackward))
    strips_kernel(const __grid_constant__ Problem<T> problem) {
  constexpr int V = channels_in_thread(K);
  __shared__ float shared[kThreads * V * (kBackward ? K * K : 1)];
  const Pieces& pieces = problem.pieces;
  const int channel = pieces.first_channel() + threadIdx.x * V;
  SumsPack<V> sums;
  [[maybe_unused]] float of_taps[V * K * K] = {};
  await_inputs();
  if (channel < pieces.channels) {
    const Channels<T, K, V> own(problem, channel);
    if constexpr (kBackward) {
      pieces.each([&](const Piece& piece) { send_piece_back<T, K, S>(problem, piece, channel, own, sums, of_taps); });
    } else {
      float tainted = 0;
      pieces.each([&](const Piece& piece) { convolve_piece<T, K, S>(problem, piece, channel, own, sums, tainted); });
      problem.flag.raise_if(tainted != 0);
    }
  }
  const int64_t part = pieces.part();
  pieces.store_sums<1>(sums.first.at, shared, problem.partial_sums + part * 2 * pieces.channels);
  pieces.store_sums<1>(sums.second.at, shared, problem.partial_sums + (part * 2 + 1) * pieces.channels);
  if constexpr (kBackward)
    pieces.store_sums<K * K>(of_taps, shared, problem.parts_of_weight + part * pieces.channels * K * K);
}

// Returns the result with its sums, and backward the parts of the weight's gradient.
template <bool kBackward>
std::pair<WithSums, Tensor> run(const NormalizedDepthwise& task, const Tensor& dy) {
  const ConvGeometry& geometry = task.geometry;
  const auto side = static_cast<int>(geometry.rows.filter);
  const auto stride = static_cast<int>(geometry.rows.stride);
  const Plane in{static_cast<int>(geometry.rows.length), static_cast<int>(geometry.columns.length)};
  const Plane out{static_cast<int>(geometry.rows.out_length()), static_cast<int>(geometry.columns.out_length())};
  const Pieces pieces(
      task.x, out.rows,
      kBackward ? ceil_div(in.columns, inputs_in_strip(stride)) : ceil_div(out.columns, kOutputsInStrip),
      channels_in_thread(side), resident_blocks(stride, kBackward));
  const Device device = task.x.device();
  const WithSums result{Tensor::empty(kBackward ? geometry.x_shape() : geometry.y_shape(), task.x.dtype(), device),
                        Tensor::empty({pieces.parts, 2, pieces.channels}, DType::kFloat32, device)};
  const Tensor parts =
      kBackward ? Tensor::empty({pieces.parts, task.weight.numel()}, DType::kFloat32, device) : Tensor();
  with_half_type(task.x.dtype(), [&]<class T>(T) {
    auto* kernel = stride == 1 ? strips_kernel<T, 3, 1, kBackward> : strips_kernel<T, 3, 2, kBackward>;
    if (side == 5) kernel = stride == 1 ? strips_kernel<T, 5, 1, kBackward> : strips_kernel<T, 5, 2, kBackward>;
    launch(kernel, pieces.grid(),
           Problem<T>{pieces, in, out, task.activation, task.x.data<T>(), task.coefficients.data<float>(),
                      task.weight.data<T>(), data_or_null<T>(dy), result.values.data<T>(),
                      result.partial_sums.data<float>(), data_or_null<float>(parts), overflow_flag(device)});
  });
  return {result, parts};
}

}  // namespace

WithSums convolve_normalized(Cuda, const NormalizedDepthwise& task) { return run<false>(task, {}).first; }

DepthwiseGradients send_back_normalized(Cuda cuda, const NormalizedDepthwise& task, const Tensor& dy) {
  const auto [g, parts] = run<true>(task, dy);
  const Tensor of_weight = empty_like(task.weight);
  sum_rows(cuda, parts, of_weight);
  return {g, of_weight};
}

}  // namespace mezzo
