// Attention with heads of 64. Scores and softmax are FP32; the weights, and the scores' gradient, round before they are
// multiplied. Backward computes the scores twice, by keys and by queries, so that no sum is shared between blocks.

#include <cfloat>

#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/attention/fused.h"
#include "mezzo/ops/attention/tiles.cuh"

namespace mezzo {
namespace {

struct Problem {
  constexpr int padded_queries() const { return (queries + kTileSide - 1) / kTileSide * kTileSide; }
  __device__ int64_t head() const { return int64_t{blockIdx.z} * gridDim.y + blockIdx.y; }

  CUtensorMap q, k, v, out, dy, gradients[3];
  int queries;
  int keys;
  bool causal;
  float scale;
  float inverse_scale;
  float* statistics;  // for each query: the base-2 logarithm of its softmax's divisor
  // For each of the padded queries: that, and the dot product of its output and dy times the scale.
  float2* notes;
  // Optional: a number for each key, of the inputs' type.
  const void* bias;
  int64_t bias_strides[2];
  // Optional: each tile's sums of the gradients, as [batch, tiles, 3, heads, kHeadWidth].
  float* partial_sums;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ __forceinline__ bool hides(const Problem& problem, int query, int key) {
  return key >= problem.keys || (problem.causal && key > query);
}

// Of the keys that a tile of queries sees.
__device__ __forceinline__ int end_of_keys(const Problem& problem, int first_query) {
  return problem.causal ? min(problem.keys, first_query + kTileSide) : problem.keys;
}

// Calls work(Int<columns>): a tile's last few rows, such as a class token's, take a narrow product.
template <class Work>
__device__ __forceinline__ void with_columns(int rows_left, Work work) {
  rows_left <= 16 ? work(Int<16>{}) : work(Int<kTileSide>{});
}

template <class T>
__device__ __forceinline__ const T* biases_of(const Problem& problem) {
  return static_cast<const T*>(problem.bias) + blockIdx.z * problem.bias_strides[0] +
         blockIdx.y * problem.bias_strides[1];
}

// The scale comes later, so a bias is divided by it.
template <class T, int N>
__device__ __forceinline__ void hide_keys(const Problem& problem, float (&scores)[N], int first_query, int first_key) {
  if (problem.bias != nullptr) {
#pragma unroll
    for (int eighth = 0; eighth < N / 4; ++eighth) {
      const int key = min(first_key + column_of_score(4 * eighth), (problem.keys - 1) & ~1);
      const Floats<2> two = widen(load_pack<2>(biases_of<T>(problem) + key));
#pragma unroll
      for (int i = 4 * eighth; i < 4 * eighth + 4; ++i) scores[i] = fmaf(two[i % 2], problem.inverse_scale, scores[i]);
    }
  }
  if (!hides(problem, first_query, first_key + 2 * N - 1)) return;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (hides(problem, first_query + row_of_score(i), first_key + column_of_score(i))) scores[i] = -INFINITY;
  }
}

template <class Combine>
__device__ __forceinline__ float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kFullWarp, value, 1));
  return combine(value, __shfl_xor_sync(kFullWarp, value, 2));
}

__device__ __forceinline__ void load_two(const CUtensorMap& first, const CUtensorMap& second, int row, uint32_t to,
                                         Barrier barrier, int more_bytes = 0) {
  barrier.arrive_and_announce(2 * kTileBytes + more_bytes);
  load_head_tile(to, first, row, barrier);
  load_head_tile(to + kTileBytes, second, row, barrier);
}

// The product rounds as the row's largest did. A fused one would leave a huge score's rounding error in the exponent.
__device__ __forceinline__ float weight_of(float score, float factor, float offset) {
  return quick_exp2(__fmul_rn(score, factor) - offset);
}

// And the gradients of their weights.
template <class T, int N>
__device__ __forceinline__ void find_scores(const TileRing& ring, int stage, float (&scores)[N],
                                            float (&gradients)[N]) {
  multiply_now(
      [&] {
        start_dots<T>(scores, ring.own(0), ring.passing(stage, 0));
        start_dots<T>(gradients, ring.own(1), ring.passing(stage, 1));
      },
      scores, gradients);
}

// Turns a score into its weight, and the weight's gradient into the score's.
__device__ __forceinline__ void send_back(float& score, float& gradient, float2 note, float scale) {
  score = weight_of(score, scale * kLog2E, note.x);
  gradient = score * fmaf(gradient, scale, -note.y);
}

// `which` is 0 for the queries, 1 for the keys and 2 for the values.
template <class T>
__device__ __forceinline__ void store_gradient(const Problem& problem, int which, int first, const TileSums& sums,
                                               uint32_t tile) {
  store_head_tile<T>(problem.gradients[which], first, sums, tile);
  if (problem.partial_sums == nullptr) return;
  const int64_t part = int64_t{blockIdx.z} * (gridDim.x / 2) + first / kTileSide;
  sum_columns<T>(tile, problem.queries - first,
                 problem.partial_sums + ((part * 3 + which) * gridDim.y + blockIdx.y) * kHeadWidth);
}

template <class T>
__device__ __forceinline__ void send_back_to_keys(const Problem& problem, const TileRing& ring, int first) {
  const float2* notes = problem.notes + problem.head() * problem.padded_queries();
  TileSums dk = {};
  TileSums dv = {};
  const auto load = [&](int stage, int query) {
    load_two(problem.q, problem.dy, query, ring.passing(stage, 0), ring.filled(stage), TileRing::kNoteBytes);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     ring.notes(stage)),
                 "l"(notes + query), "n"(TileRing::kNoteBytes), "r"(ring.filled(stage).address)
                 : "memory");
  };
  const auto use = [&](int stage, int query) {
    with_columns(problem.queries - query, [&]<int kColumns>(Int<kColumns>) {
      Scores<kColumns> weights;
      Scores<kColumns> gradients;
      find_scores<T>(ring, stage, weights, gradients);
      if (problem.bias != nullptr) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto bias =
              static_cast<float>(biases_of<T>(problem)[min(first + row_of_score(2 * half), problem.keys - 1)]);
#pragma unroll
          for (int i = 0; i < kColumns / 4; ++i)
            weights[i / 2 * 4 + 2 * half + i % 2] =
                fmaf(bias, problem.inverse_scale, weights[i / 2 * 4 + 2 * half + i % 2]);
        }
      }
      if (problem.causal && query == first) {
#pragma unroll
        for (int i = 0; i < kColumns / 2; ++i)
          weights[i] = row_of_score(i) > column_of_score(i) ? -INFINITY : weights[i];
      }
#pragma unroll
      for (int eighth = 0; eighth < kColumns / 8; ++eighth) {
        const uint4 words = load_shared(ring.notes(stage) + column_of_score(4 * eighth) * sizeof(float2));
        const float2 two[] = {{__uint_as_float(words.x), __uint_as_float(words.y)},
                              {__uint_as_float(words.z), __uint_as_float(words.w)}};
#pragma unroll
        for (int i = 4 * eighth; i < 4 * eighth + 4; ++i)
          send_back(weights[i], gradients[i], two[i % 2], problem.scale);
      }
      uint4 rounded[2][kColumns / 16];
      round_scores<T>(weights, rounded[0]);
      round_scores<T>(gradients, rounded[1]);
      multiply_now(
          [&] {
            start_weighted_sum<T>(dv, rounded[0], ring.passing(stage, 1));
            start_weighted_sum<T>(dk, rounded[1], ring.passing(stage, 0));
          },
          dk, dv);
    });
  };
  ring.run(
      problem.causal ? first : 0, problem.queries,
      [&] { load_two(problem.k, problem.v, first, ring.own(0), ring.own_filled()); }, load, use);
  store_gradient<T>(problem, 1, first, dk, ring.own(0));
  store_gradient<T>(problem, 2, first, dv, ring.own(1));
}

template <class T>
__device__ __forceinline__ void send_back_to_queries(const Problem& problem, const TileRing& ring, int first) {
  const float2* notes = problem.notes + problem.head() * problem.padded_queries() + first;
  float2 own[2] = {};
  TileSums dq = {};
  const auto use = [&](int stage, int key) {
    if (key == 0) own[0] = notes[row_of_score(0)], own[1] = notes[row_of_score(2)];
    with_columns(problem.keys - key, [&]<int kColumns>(Int<kColumns>) {
      Scores<kColumns> weights;
      Scores<kColumns> gradients;
      find_scores<T>(ring, stage, weights, gradients);
      hide_keys<T>(problem, weights, first, key);
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) send_back(weights[i], gradients[i], own[i / 2 % 2], problem.scale);
      uint4 rounded[kColumns / 16];
      round_scores<T>(gradients, rounded);
      multiply_now([&] { start_weighted_sum<T>(dq, rounded, ring.passing(stage, 0)); }, dq);
    });
  };
  ring.run(
      0, end_of_keys(problem, first), [&] { load_two(problem.q, problem.dy, first, ring.own(0), ring.own_filled()); },
      [&](int stage, int key) { load_two(problem.k, problem.v, key, ring.passing(stage, 0), ring.filled(stage)); },
      use);
  store_gradient<T>(problem, 0, first, dq, ring.own(0));
}

#endif

// Each of two groups takes a tile of queries. The last tiles come first, since with causality they take longest.
template <class T>
__global__ void __launch_bounds__(2 * kGroupThreads, 2) attention_kernel(const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const TileRing ring{start_of_tiles()};
  const int group = own_group();
  const int top = (gridDim.x - 1 - blockIdx.x) * 2 * kTileSide;
  const int first = top + group * kTileSide;
  const int end = first < problem.queries ? end_of_keys(problem, first) : 0;
  const float factor = problem.scale * kLog2E;
  // Times the factor. It starts finite, so that a tile which is all hidden gives weights of 0.
  float largest[2] = {-FLT_MAX, -FLT_MAX};
  float divisors[2] = {};
  TileSums out = {};
  const auto use = [&](int stage, int key) {
    if (key >= end) return;
    with_columns(problem.keys - key, [&]<int kColumns>(Int<kColumns>) {
      Scores<kColumns> scores;
      multiply_now([&] { start_dots<T>(scores, ring.own(group), ring.passing(stage, 0)); }, scores);
      hide_keys<T>(problem, scores, first, key);
      float shrink[2] = {-INFINITY, -INFINITY};
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) shrink[i / 2 % 2] = fmaxf(shrink[i / 2 % 2], scores[i]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float now = fmaxf(
            largest[half], __fmul_rn(across_row(shrink[half], [](float a, float b) { return fmaxf(a, b); }), factor));
        shrink[half] = quick_exp2(largest[half] - now);
        divisors[half] *= shrink[half];
        largest[half] = now;
      }
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i)
        divisors[i / 2 % 2] += scores[i] = weight_of(scores[i], factor, largest[i / 2 % 2]);
      if (__any_sync(kFullWarp, shrink[0] != 1 || shrink[1] != 1)) {
#pragma unroll
        for (int i = 0; i < kHeadWidth / 2; ++i) out[i] *= shrink[i / 2 % 2];
      }
      uint4 weights[kColumns / 16];
      round_scores<T>(scores, weights);
      pin(out);
      multiply_now([&] { start_weighted_sum<T>(out, weights, ring.passing(stage, 1)); }, out);
    });
  };
  const auto load_queries = [&] {
    ring.own_filled().arrive_and_announce(2 * kTileBytes);
    for (int which = 0; which < 2; ++which)
      load_head_tile(ring.own(which), problem.q, top + which * kTileSide, ring.own_filled());
  };
  ring.run(
      0, end_of_keys(problem, top + kTileSide), load_queries,
      [&](int stage, int key) { load_two(problem.k, problem.v, key, ring.passing(stage, 0), ring.filled(stage)); },
      use);
  if (first >= problem.queries) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float divisor = across_row(divisors[half], Plus());
    const bool sees_no_key = divisor == 0 && problem.bias != nullptr;
    divisors[half] = sees_no_key ? 0 : 1 / divisor;
    if (const int query = first + row_of_score(2 * half); query < problem.queries && threadIdx.x % 4 == 0)
      problem.statistics[problem.head() * problem.queries + query] =
          sees_no_key ? INFINITY : largest[half] + log2f(divisor);
  }
#pragma unroll
  for (int i = 0; i < kHeadWidth / 2; ++i) out[i] *= divisors[i / 2 % 2];
  store_head_tile<T>(problem.out, first, out, ring.own(group));
  finish_stores();
#endif
}

template <class T>
__global__ void __launch_bounds__(kGroupThreads, 3) attention_gradient_kernel(const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const TileRing ring{start_of_tiles()};
  const int first = blockIdx.x / 2 * kTileSide;
  if (blockIdx.x % 2 == 0) {
    if (first < problem.keys) send_back_to_keys<T>(problem, ring, first);
  } else if (first < problem.queries) {
    send_back_to_queries<T>(problem, ring, problem.padded_queries() - kTileSide - first);
  }
  finish_stores();
#endif
}

struct Strides {
  int64_t of[3];
};

// Eight threads take a query, and a block a tile of them. Beyond the last, every weight is to be 0.
template <class T>
__global__ void notes_kernel(const __grid_constant__ Problem problem, const T* out, const T* dy, Strides strides) {
  constexpr int kRows = kBlockThreads / 8;
  Pack<T, kPackSize> packs[2][kTileSide / kRows];
  await_inputs();
#pragma unroll
  for (int k = 0; k < kTileSide / kRows; ++k) {
    const int query = min(blockIdx.x * kTileSide + k * kRows + threadIdx.x / 8, problem.queries - 1);
    const int64_t offset =
        blockIdx.z * strides.of[0] + blockIdx.y * strides.of[1] + query * strides.of[2] + threadIdx.x % 8 * kPackSize;
    packs[0][k] = load_pack<kPackSize>(out + offset);
    packs[1][k] = load_pack<kPackSize>(dy + offset);
  }
#pragma unroll
  for (int k = 0; k < kTileSide / kRows; ++k) {
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i)
      dot = fmaf(static_cast<float>(packs[0][k][i]), static_cast<float>(packs[1][k][i]), dot);
    for (int step = 1; step < 8; step *= 2) dot += __shfl_xor_sync(kFullWarp, dot, step);
    const int query = blockIdx.x * kTileSide + k * kRows + threadIdx.x / 8;
    if (threadIdx.x % 8 != 0) continue;
    problem.notes[problem.head() * problem.padded_queries() + query] =
        query < problem.queries
            ? float2{problem.statistics[problem.head() * problem.queries + query], dot * problem.scale}
            : float2{INFINITY, 0};
  }
}

class WarpgroupAttention final : public FusedAttention {
  Tensor run(const FusedTask& task, const Result& result, const Tensor& dy,
             const std::array<Tensor, 3>& gradients) const override {
    const auto& [queries, keys, values] = task.inputs;
    const Shape& shape = queries.shape;
    const auto tiles = [](const View& view) { return heads_of(view.base, view.shape, view.layout); };
    Problem problem{.q = tiles(queries),
                    .k = tiles(keys),
                    .v = tiles(values),
                    .queries = static_cast<int>(shape[2]),
                    .keys = static_cast<int>(keys.shape[2]),
                    .causal = task.causal,
                    .scale = task.scale,
                    .inverse_scale = 1 / task.scale,
                    .statistics = result.statistics.data<float>()};
    for (int axis = 0; axis < 2 && task.bias.defined(); ++axis) {
      problem.bias = task.bias.data();
      problem.bias_strides[axis] = task.bias.size(axis) == 1 ? 0 : strides_of(task.bias.shape())[axis];
    }
    const auto blocks = [&](int64_t count) { return dim3(count, shape[1], shape[0]); };
    const auto launch_on_ring = [&](auto* kernel, int64_t count, unsigned groups) {
      check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, TileRing::kBytes),
                 "preparing a kernel");
      launch(kernel, {blocks(count), groups * kGroupThreads, TileRing::kBytes}, problem);
    };
    Tensor partial_sums;
    with_half_type(result.output.dtype(), [&]<class T>(T) {
      if (!dy.defined()) {
        problem.out = heads_of(result.output, shape, task.of_output);
        return launch_on_ring(attention_kernel<T>, ceil_div(problem.queries, 2 * kTileSide), 2);
      }
      const Tensor notes =
          Tensor::empty({shape[0], shape[1], problem.padded_queries(), 2}, DType::kFloat32, dy.device());
      problem.notes = notes.data<float2>();
      problem.dy = heads_of(dy, shape, task.of_output);
      for (int i = 0; i < 3; ++i)
        problem.gradients[i] = heads_of(gradients[i], task.inputs[i].shape, task.of_gradients[i]);
      if (task.is_packed) {
        partial_sums = Tensor::empty({shape[0] * problem.padded_queries() / kTileSide, 1, 3 * shape[1] * kHeadWidth},
                                     DType::kFloat32, dy.device());
        problem.partial_sums = partial_sums.data<float>();
      }
      const Shape& strides = task.of_output.strides;
      launch(notes_kernel<T>, {blocks(problem.padded_queries() / kTileSide)}, problem, result.output.data<T>(),
             dy.data<T>(), Strides{{strides[0], strides[1], strides[2]}});
      launch_on_ring(attention_gradient_kernel<T>, 2 * ceil_div(std::max(problem.queries, problem.keys), kTileSide), 1);
    });
    return partial_sums;
  }
  std::string_view name() const override { return "Mezzo's warpgroup attention"; }
};

}  // namespace

std::shared_ptr<const FusedAttention> own_attention(Cuda, const FusedTask& task, const Tensor& mask) {
  const Shape& shape = task.inputs[0].shape;
  const bool fits = has_warpgroups() && shape[3] == kHeadWidth && std::max(shape[0], shape[1]) < 1 << 16 &&
                    std::max(shape[2], task.inputs[1].shape[2]) < 1 << 30;
  const bool masks_keys_alone = !mask.defined() || mask.rank() < 2 || mask.size(-2) == 1;
  return fits && masks_keys_alone && !task.key.defined() ? std::make_shared<WarpgroupAttention>() : nullptr;
}

}  // namespace mezzo
