// Attention over few keys, as in a vision transformer: a block holds one head whole in shared memory, so neither
// direction needs a second kernel. Scores and softmax are FP32. The weights, and the scores' gradient, round before
// they are multiplied.

#include <numbers>

#include "mezzo/ops/attention/fused.h"
#include "mezzo/ops/matmul/warpgroup.cuh"

namespace mezzo {
namespace {

constexpr int kWidth = kTileSide;
constexpr int kMaxLength = 256;
// A warp takes so many rows at a time.
constexpr int kBand = 16;
constexpr int kForwardWarps = 4;
constexpr int kBackwardWarps = 6;

// [batch, heads, length, kWidth], of which a block sees one head.
template <class T>
struct Heads {
  Heads() = default;
  Heads(const Tensor& base, const Layout& layout)
      : data(base.data<T>() + layout.offset), strides{layout.strides[0], layout.strides[1], layout.strides[2]} {}
  __device__ T* row(int index) const {
    return data + blockIdx.y * strides[0] + blockIdx.x * strides[1] + index * strides[2];
  }

  T* data;
  int64_t strides[3];
};

template <class T>
struct Problem {
  constexpr int query_rows() const { return (queries + kBand - 1) / kBand * kBand; }
  constexpr int key_rows() const { return (keys + kBand - 1) / kBand * kBand; }
  __device__ float* own_statistics() const {
    return statistics + (int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * queries;
  }

  int queries;
  int keys;
  float scale;
  float* statistics;  // for each query: the base-2 logarithm of its softmax's divisor
  Heads<T> q, k, v, out, dy, dq, dk, dv;
};

#if __CUDA_ARCH__ >= 800

constexpr float kLog2E = std::numbers::log2e_v<float>;

// A warp's 16x16 scores. Elements 2, 3, 6 and 7 of a thread are in its lower row, and 4 to 7 in the right half.
using Square = Floats<8>;
// Its 16 rows of a result, and of an operand.
using Band = Square[kWidth / kBand];
using Operand = uint4[kWidth / kBand];

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int column_in_square(int element) { return element / 4 * 8 + lane() % 4 * 2 + element % 2; }

__device__ __forceinline__ float power_of_2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class T>
__device__ __forceinline__ void start_copying(uint32_t to, const Heads<T>& from, int length, int rows) {
  for (int row = threadIdx.x / 8; row < rows; row += blockDim.x / 8)
    copy_piece(to + swizzled(row, threadIdx.x % 8), from.row(min(row, length - 1)) + threadIdx.x % 8 * kPackSize,
               row < length);
}

template <bool kTranspose>
__device__ __forceinline__ uint4 load_square(uint32_t address) {
  uint4 words;
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address));
  }
  return words;
}

template <class T>
__device__ __forceinline__ void add_product(Square& sums, uint4 a, uint4 b) {
#define MEZZO_MMA(type, at, first, second)                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                 \
      : "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3]) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(first), "r"(second))
  if constexpr (std::is_same_v<T, __half>) {
    MEZZO_MMA("f16", 0, b.x, b.y);
    MEZZO_MMA("f16", 4, b.z, b.w);
  } else {
    MEZZO_MMA("bf16", 0, b.x, b.y);
    MEZZO_MMA("bf16", 4, b.z, b.w);
  }
#undef MEZZO_MMA
}

// 16 rows of a matrix in shared memory.
struct Rows {
  __device__ __forceinline__ Rows(uint32_t matrix, int first) : address(matrix + first * kRowBytes) {}

  __device__ __forceinline__ void load(Operand& into) const {
#pragma unroll
    for (int k = 0; k < kWidth / kBand; ++k)
      into[k] = load_square<false>(address + swizzled(lane() % 16, 2 * k + lane() / 16));
  }
  // Each row of `a` times each of these.
  template <class T>
  __device__ __forceinline__ Square dots_with(const Operand& a) const {
    Square sums{};
#pragma unroll
    for (int k = 0; k < kWidth / kBand; ++k)
      add_product<T>(sums, a[k],
                     load_square<false>(address + swizzled(lane() % 8 + lane() / 16 * 8, 2 * k + lane() / 8 % 2)));
    return sums;
  }
  template <class T>
  __device__ __forceinline__ void add_weighted(Band& sums, const Square& weights) const {
    const Pack<T, 8> rounded = narrow<T>(weights);
#pragma unroll
    for (int j = 0; j < kWidth / kBand; ++j)
      add_product<T>(sums[j], reinterpret_cast<const uint4&>(rounded),
                     load_square<true>(address + swizzled(lane() % 16, 2 * j + lane() / 16)));
  }

  uint32_t address;
};

// Neighbours trade a pair, so that four of them write a whole sector.
template <class T>
__device__ __forceinline__ void store_band(const Heads<T>& to, int first, int length, const Band& band) {
  const bool is_odd = lane() % 2 != 0;
#pragma unroll
  for (int j = 0; j < kWidth / kBand; ++j) {
    const Pack<T, 8> rounded = narrow<T>(band[j]);
    const uint4 words = reinterpret_cast<const uint4&>(rounded);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t left = half == 0 ? words.x : words.y;
      const uint32_t right = half == 0 ? words.z : words.w;
      const uint32_t traded = __shfl_xor_sync(kFullWarp, is_odd ? left : right, 1);
      if (const int row = first + half * 8 + lane() / 4; row < length)
        *reinterpret_cast<uint2*>(to.row(row) + j * kBand + (is_odd ? 8 : 0) + lane() % 4 / 2 * 4) =
            is_odd ? uint2{traded, right} : uint2{left, traded};
    }
  }
}

template <class Combine>
__device__ __forceinline__ float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kFullWarp, value, 1));
  return combine(value, __shfl_xor_sync(kFullWarp, value, 2));
}

template <class T>
__device__ __forceinline__ void load_queries(const Problem<T>& problem, int first, Operand& into) {
  const auto words_of = [&](int half) {
    return reinterpret_cast<const uint32_t*>(problem.q.row(min(first + half * 8 + lane() / 4, problem.queries - 1))) +
           lane() % 4;
  };
#pragma unroll
  for (int k = 0; k < kWidth / kBand; ++k)
    into[k] = {words_of(0)[8 * k], words_of(1)[8 * k], words_of(0)[8 * k + 4], words_of(1)[8 * k + 4]};
}

template <class T>
__device__ __forceinline__ void attend_band(const Problem<T>& problem, uint32_t keys, uint32_t values, int first,
                                            const Operand& queries) {
  constexpr int kAtOnce = 4;
  const float factor = problem.scale * kLog2E;
  float largest[2] = {-INFINITY, -INFINITY};
  float divisors[2] = {};
  Band out = {};
  for (int start = 0; start < problem.keys; start += kAtOnce * kBand) {
    const auto each_square = [&](auto work) {
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (start + j * kBand < problem.keys) work(j, start + j * kBand);
      }
    };
    Square scores[kAtOnce];
    float now[2] = {largest[0], largest[1]};
    each_square([&](int j, int key) {
      scores[j] = Rows(keys, key).dots_with<T>(queries);
      if (key + kBand > problem.keys) {
#pragma unroll
        for (int i = 0; i < 8; ++i) scores[j][i] = key + column_in_square(i) < problem.keys ? scores[j][i] : -INFINITY;
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) now[i / 2 % 2] = fmaxf(now[i / 2 % 2], scores[j][i]);
    });
    float shrink[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      now[half] = across_row(now[half], [](float a, float b) { return fmaxf(a, b); });
      shrink[half] = power_of_2((largest[half] - now[half]) * factor);
      divisors[half] *= shrink[half];
      largest[half] = now[half];
    }
#pragma unroll
    for (int i = 0; i < 8 * kWidth / kBand; ++i) out[i / 8][i % 8] *= shrink[i / 2 % 2];
    each_square([&](int j, int key) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        divisors[i / 2 % 2] += scores[j][i] = power_of_2((scores[j][i] - now[i / 2 % 2]) * factor);
      Rows(values, key).add_weighted<T>(out, scores[j]);
    });
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float divisor = across_row(divisors[half], Plus());
    divisors[half] = 1 / divisor;
    if (const int row = first + half * 8 + lane() / 4; row < problem.queries && lane() % 4 == 0)
      problem.own_statistics()[row] = __fmul_rn(largest[half], factor) + log2f(divisor);
  }
#pragma unroll
  for (int i = 0; i < 8 * kWidth / kBand; ++i) out[i / 8][i % 8] *= divisors[i / 2 % 2];
  store_band(problem.out, first, problem.queries, out);
}

// One head in shared memory.
struct Head {
  uint32_t q, dy, k, v;
  float2* of_query;  // its statistic, and the dot product of its output and dy times the scale
};

// Turns a score into its weight, and the weight's gradient into the score's.
__device__ __forceinline__ void send_back(float& score, float& gradient, float2 of_query, float scale) {
  score = power_of_2(__fmul_rn(score, scale * kLog2E) - of_query.x);
  gradient = score * fmaf(gradient, scale, -of_query.y);
}

template <class T>
__device__ __forceinline__ void send_back_to_keys(const Problem<T>& problem, const Head& head, int first) {
  Operand keys;
  Operand values;
  Rows(head.k, first).load(keys);
  Rows(head.v, first).load(values);
  Band dk = {};
  Band dv = {};
#pragma unroll 2
  for (int query = 0; query < problem.queries; query += kBand) {
    Square weights = Rows(head.q, query).dots_with<T>(keys);
    Square gradients = Rows(head.dy, query).dots_with<T>(values);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float4 two = *reinterpret_cast<const float4*>(head.of_query + query + column_in_square(4 * side));
#pragma unroll
      for (int i = 4 * side; i < 4 * side + 4; ++i)
        send_back(weights[i], gradients[i], i % 2 == 0 ? float2{two.x, two.y} : float2{two.z, two.w}, problem.scale);
    }
    Rows(head.dy, query).add_weighted<T>(dv, weights);
    Rows(head.q, query).add_weighted<T>(dk, gradients);
  }
  store_band(problem.dk, first, problem.keys, dk);
  store_band(problem.dv, first, problem.keys, dv);
}

template <class T>
__device__ __forceinline__ void send_back_to_queries(const Problem<T>& problem, const Head& head, int first) {
  Operand queries;
  Operand dy;
  Rows(head.q, first).load(queries);
  Rows(head.dy, first).load(dy);
  const float2 own[2] = {head.of_query[first + lane() / 4], head.of_query[first + 8 + lane() / 4]};
  Band dq = {};
#pragma unroll 2
  for (int key = 0; key < problem.keys; key += kBand) {
    Square weights = Rows(head.k, key).dots_with<T>(queries);
    Square gradients = Rows(head.v, key).dots_with<T>(dy);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      send_back(weights[i], gradients[i], own[i / 2 % 2], problem.scale);
      if (key + column_in_square(i) >= problem.keys) gradients[i] = 0;
    }
    Rows(head.k, key).add_weighted<T>(dq, gradients);
  }
  store_band(problem.dq, first, problem.queries, dq);
}

__device__ __forceinline__ void finish_copying() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

#endif

template <class T>
__global__ void __launch_bounds__(kForwardWarps* kWarpSize, 4)
    short_attention_kernel(const __grid_constant__ Problem<T> problem) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) std::byte shared[];
  const uint32_t keys = shared_address(shared);
  const uint32_t values = keys + problem.key_rows() * kRowBytes;
  await_inputs();
  start_copying(keys, problem.k, problem.keys, problem.key_rows());
  start_copying(values, problem.v, problem.keys, problem.key_rows());
  // Blocks differ in which warps get an odd band, or one scheduler would get them all.
  int first = (threadIdx.x / kWarpSize + blockIdx.x + blockIdx.y) % kForwardWarps * kBand;
  Operand queries;
  load_queries(problem, first, queries);
  for (int row = threadIdx.x; row < problem.queries; row += blockDim.x) prefetch_line(problem.q.row(row));
  finish_copying();
  while (first < problem.queries) {
    attend_band(problem, keys, values, first, queries);
    first += kForwardWarps * kBand;
    load_queries(problem, first, queries);
  }
#endif
}

// The scores are computed twice, by keys and by queries, so that no sum is shared between warps.
template <class T>
__global__ void __launch_bounds__(kBackwardWarps* kWarpSize, 2)
    short_attention_gradient_kernel(const __grid_constant__ Problem<T> problem) {
#if __CUDA_ARCH__ >= 800
  constexpr int kRowsAtOnce = kBackwardWarps * kWarpSize / 8;
  constexpr int kRounds = (kMaxLength + kRowsAtOnce - 1) / kRowsAtOnce;
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ int next_band;
  const int query_bytes = problem.query_rows() * kRowBytes;
  const int key_bytes = problem.key_rows() * kRowBytes;
  const uint32_t start = shared_address(shared);
  const Head head{start, start + query_bytes, start + 2 * query_bytes, start + 2 * query_bytes + key_bytes,
                  reinterpret_cast<float2*>(shared + 2 * (query_bytes + key_bytes))};
  if (threadIdx.x == 0) next_band = kBackwardWarps;
  await_inputs();
  start_copying(head.q, problem.q, problem.queries, problem.query_rows());
  start_copying(head.dy, problem.dy, problem.queries, problem.query_rows());
  start_copying(head.k, problem.k, problem.keys, problem.key_rows());
  start_copying(head.v, problem.v, problem.keys, problem.key_rows());
  Pack<T, kPackSize> outputs[kRounds];
  float statistics[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = min(round * kRowsAtOnce + static_cast<int>(threadIdx.x) / 8, problem.queries - 1);
    outputs[round] = load_pack<kPackSize>(problem.out.row(row) + threadIdx.x % 8 * kPackSize);
    statistics[round] = problem.own_statistics()[row];
  }
  finish_copying();
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = round * kRowsAtOnce + threadIdx.x / 8;
    if (row >= problem.query_rows()) break;
    const Square dy =
        widen(load_pack<kPackSize>(reinterpret_cast<const T*>(shared + query_bytes + swizzled(row, threadIdx.x % 8))));
    const Square y = widen(outputs[round]);
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) dot = fmaf(dy[i], y[i], dot);
    dot = across_row(dot + __shfl_xor_sync(kFullWarp, dot, 4), Plus());
    if (threadIdx.x % 8 == 0)
      head.of_query[row] = row < problem.queries ? float2{statistics[round], dot * problem.scale} : float2{INFINITY, 0};
  }
  __syncthreads();

  const int key_bands = problem.key_rows() / kBand;
  for (int band = threadIdx.x / kWarpSize; band < key_bands + problem.query_rows() / kBand;) {
    band < key_bands ? send_back_to_keys(problem, head, band * kBand)
                     : send_back_to_queries(problem, head, (band - key_bands) * kBand);
    band = __shfl_sync(kFullWarp, lane() == 0 ? atomicAdd(&next_band, 1) : 0, 0);
  }
#endif
}

int64_t backward_bytes(int64_t queries, int64_t keys) {
  return round_up(queries, kBand) * (2 * kRowBytes + sizeof(float2)) + round_up(keys, kBand) * 2 * kRowBytes;
}

class ShortAttention final : public FusedAttention {
  void run(const FusedTask& task, const Result& result, const Tensor& dy,
           const std::array<Tensor, 3>& gradients) const override {
    const auto& [queries, keys, values] = task.inputs;
    const Shape& shape = queries.shape;
    with_half_type(result.output.dtype(), [&]<class T>(T) {
      Problem<T> problem{static_cast<int>(shape[2]),      static_cast<int>(keys.shape[2]), task.scale,
                         result.statistics.data<float>(), {queries.base, queries.layout},  {keys.base, keys.layout},
                         {values.base, values.layout},    {result.output, task.of_output}};
      Grid grid{dim3(shape[1], shape[0]), kForwardWarps * kWarpSize, 2UL * problem.key_rows() * kRowBytes};
      auto* kernel = short_attention_kernel<T>;
      if (dy.defined()) {
        problem.dy = {dy, task.of_output};
        problem.dq = {gradients[0], task.of_gradients[0]};
        problem.dk = {gradients[1], task.of_gradients[1]};
        problem.dv = {gradients[2], task.of_gradients[2]};
        grid = {grid.blocks, kBackwardWarps * kWarpSize,
                static_cast<size_t>(backward_bytes(problem.queries, problem.keys))};
        kernel = short_attention_gradient_kernel<T>;
      }
      check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      cuda_context().shared_memory_per_block - 1024),
                 "preparing a kernel");
      launch(kernel, grid, problem);
    });
  }
  std::string_view name() const override { return "Mezzo's attention over few keys"; }
};

}  // namespace

std::shared_ptr<const FusedAttention> short_attention(Cuda, const FusedTask& task) {
  const Shape& shape = task.inputs[0].shape;
  const int64_t keys = task.inputs[1].shape[2];
  const CudaContext& context = cuda_context();
  const bool fits = context.capability >= 80 && std::ranges::max({__CUDA_ARCH_LIST__}) >= 800 && shape[3] == kWidth &&
                    std::max(shape[2], keys) <= kMaxLength && shape[0] < 1 << 16 &&
                    backward_bytes(shape[2], keys) <= context.shared_memory_per_block - 1024;
  return fits && !task.causal && !task.bias.defined() && !task.key.defined() ? std::make_shared<ShortAttention>()
                                                                             : nullptr;
}

}  // namespace mezzo
