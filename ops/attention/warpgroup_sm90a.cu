// Flash attention with wgmma and TMA, for heads of up to 128. Scores and softmax are FP32; the weights, and the scores'
// gradient, round before they are multiplied. Backward computes the scores once by keys, once by queries, and once more
// for a learned bias, so that no sum is shared between blocks.

#include "mezzo/ops/attention/tiles.cuh"

namespace mezzo {
namespace {

// With kRich, a kernel also has dropout and a bias for each query, which cost registers. With kDocuments it has
// the rule's positions.
template <class Type, int kChunksOfHead, bool kIsRich, bool kHasDocuments = false>
struct Form {
  using T = Type;
  using Ring = TileRing<kChunksOfHead>;
  static constexpr int kChunks = kChunksOfHead;
  static constexpr bool kRich = kIsRich;
  static constexpr bool kDocuments = kHasDocuments;
};

struct Problem : ScoreRule {
  constexpr int padded_queries() const { return (queries + kTileSide - 1) / kTileSide * kTileSide; }
  // A block's head is blockIdx.y.
  __device__ int sample() const { return first_sample + blockIdx.z; }
  __device__ int64_t head_of_all(int of_sample) const { return int64_t{of_sample} * heads + blockIdx.y; }
  __device__ TilePlace by_query(int row) const { return {sample(), static_cast<int>(blockIdx.y), row}; }
  __device__ TilePlace by_key(int row) const { return {sample(), static_cast<int>(blockIdx.y) / group, row}; }
  // Of the keys that a tile of queries sees.
  __device__ int end_of_keys(int first_query) const { return min(keys, first_query + kTileSide + diagonal); }
  __device__ int first_key_of(int query) const {
    query = min(query, queries - 1);
    return query + diagonal - min(max(positions[int64_t{sample()} * queries + query], -1), keys);
  }

  CUtensorMap q, k, v, out, dy, gradients[3];
  int first_sample;  // of this launch, since a grid takes 65,535 at most
  float inverse_scale;
  float* statistics;  // for each query: the base-2 logarithm of its softmax's divisor
  // For each of the padded queries: that, and the dot product of its output and dy times the scale.
  float2* notes;
  ColumnSums column_sums;  // a part for each sample and tile
  float* of_bias;
  int parts_of_bias;
  const int32_t* positions;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Calls work(Int<columns>): a tile's last few rows, such as a class token's, take a narrow product.
template <class Work>
__device__ __forceinline__ void with_columns(int rows_left, Work work) {
  rows_left <= 16 ? work(Int<16>{}) : work(Int<kTileSide>{});
}

// What a padding mask does to each tile of keys: it hides most of them whole, or leaves them alone. Each warp finds
// that for itself. The last of the bits stands for all later tiles.
class LiveTiles {
 public:
  template <class T>
  __device__ __forceinline__ void find(const Problem& problem, const T* biases, int begin, int end) {
    if (problem.bias == nullptr) flags_ = ~0U << kBits;
    if (problem.bias == nullptr || problem.bias_strides[2] != 0) return;
#pragma unroll 4
    for (int first = begin; first < min(end, (kBits - 1) * kTileSide); first += kTileSide) {
      const int key = min(first + static_cast<int>(threadIdx.x % kWarpSize) * 2, (problem.keys - 1) & ~1);
      const Floats<2> two = widen(load_pack<2>(biases + key));
      if (__all_sync(kFullWarp, two[0] == -INFINITY && two[1] == -INFINITY)) flags_ |= bit_of(first);
      if (__all_sync(kFullWarp, two[0] == 0 && two[1] == 0)) flags_ |= bit_of(first) << kBits;
    }
  }
  __device__ __forceinline__ bool has(int key) const { return (flags_ & bit_of(key)) == 0; }
  __device__ __forceinline__ bool has_bias(int key) const { return (flags_ & bit_of(key) << kBits) == 0; }

 private:
  static constexpr int kBits = 16;
  __device__ __forceinline__ static uint32_t bit_of(int key) { return 1U << min(key / kTileSide, kBits - 1); }

  uint32_t flags_ = 0;  // hidden tiles, and above them those whose bias is 0
};

// Where the documents of a tile of queries begin. Each warp finds the same.
template <class F>
class Documents {
 public:
  __device__ __forceinline__ void find(const Problem& problem, int first_query) {
    if constexpr (F::kDocuments) {
      const int query = first_query + static_cast<int>(threadIdx.x % kWarpSize) * 2;
      const int two[] = {problem.first_key_of(query), problem.first_key_of(query + 1)};
      earliest_ = __reduce_min_sync(kFullWarp, min(two[0], two[1]));
      latest_ = __reduce_max_sync(kFullWarp, max(two[0], two[1]));
    }
  }
  __device__ __forceinline__ bool reach(int first_key) const {
    return !F::kDocuments || first_key + kTileSide > earliest_;
  }
  template <bool kByKey, int N>
  __device__ __forceinline__ void mask(const Problem& problem, float (&scores)[N], int first_query,
                                       int first_key) const {
    if constexpr (F::kDocuments) {
      if (first_key >= latest_) return;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int query = first_query + (kByKey ? column_of_score(i) : row_of_score(i));
        const int key = first_key + (kByKey ? row_of_score(i) : column_of_score(i));
        if (key < problem.first_key_of(query)) scores[i] = -INFINITY;
      }
    }
  }

 private:
  int earliest_ = 0;
  int latest_ = 0;
};

// For rows of queries. The scale comes later, so a bias is divided by it.
template <class F, int N>
__device__ __forceinline__ void mask_by_query(const Problem& problem, const typename F::T* biases, float (&scores)[N],
                                              int first_query, int first_key, bool has_bias) {
  if (has_bias) {
    const auto row_of = [&](int half) {
      return biases + min(first_query + row_of_score(2 * half), problem.queries - 1) * problem.bias_strides[2];
    };
    const bool has_rows = F::kRich && problem.bias_strides[2] != 0;
#pragma unroll
    for (int eighth = 0; eighth < N / 4; ++eighth) {
      const int key = min(first_key + column_of_score(4 * eighth), (problem.keys - 1) & ~1);
      const Floats<2> upper = widen(load_pack<2>((F::kRich ? row_of(0) : biases) + key));
      const Floats<2> lower = has_rows ? widen(load_pack<2>(row_of(1) + key)) : upper;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        scores[4 * eighth + i] = fmaf((i < 2 ? upper : lower)[i % 2], problem.inverse_scale, scores[4 * eighth + i]);
    }
  }
  if (!problem.hides(first_query, first_key + 2 * N - 1)) return;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (problem.hides(first_query + row_of_score(i), first_key + column_of_score(i))) scores[i] = -INFINITY;
  }
}

// For rows of keys. Those beyond the last reach no result that is stored.
template <class F, int N>
__device__ __forceinline__ void mask_by_key(const Problem& problem, const typename F::T* biases, float (&scores)[N],
                                            int first_query, int first_key, bool has_bias) {
  if (has_bias) {
    const bool has_rows = F::kRich && problem.bias_strides[2] != 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* of_key = biases + min(first_key + row_of_score(2 * half), problem.keys - 1);
      const auto add = [&](auto bias_at) {
#pragma unroll
        for (int column = 0; column < N / 2; ++column) {
          const int i = column / 2 * 4 + 2 * half + column % 2;
          scores[i] = fmaf(bias_at(first_query + column_of_score(i)), problem.inverse_scale, scores[i]);
        }
      };
      if (has_rows) {
        add([&](int query) {
          return static_cast<float>(of_key[min(query, problem.queries - 1) * problem.bias_strides[2]]);
        });
      } else {
        add([bias = static_cast<float>(*of_key)](int) { return bias; });
      }
    }
  }
  const int lead = first_query + problem.diagonal - first_key;
  if (lead >= kTileSide - 1) return;
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] = row_of_score(i) > column_of_score(i) + lead ? -INFINITY : scores[i];
}

template <class F>
__device__ __forceinline__ void load_two(const CUtensorMap& first, const CUtensorMap& second, TilePlace place,
                                         uint32_t to, Barrier barrier, int more_bytes = 0) {
  barrier.arrive_and_announce(2 * F::Ring::kHeadBytes + more_bytes);
  load_head_tiles<F::kChunks>(to, first, place, barrier);
  load_head_tiles<F::kChunks>(to + F::Ring::kHeadBytes, second, place, barrier);
}

// The product rounds as the row's largest did. A fused one would leave a huge score's rounding error in the exponent.
__device__ __forceinline__ float weight_of(float score, float factor, float offset) {
  return quick_exp2(__fmul_rn(score, factor) - offset);
}

// And the gradients of their weights.
template <class F, int N>
__device__ __forceinline__ void find_scores(const typename F::Ring& ring, int stage, float (&scores)[N],
                                            float (&gradients)[N]) {
  multiply_now(
      [&] {
        start_dots<typename F::T, F::kChunks>(scores, ring.own(0), ring.passing(stage, 0));
        start_dots<typename F::T, F::kChunks>(gradients, ring.own(1), ring.passing(stage, 1));
      },
      scores, gradients);
}

// Turns a score into its weight after dropout, and that weight's gradient into the dot product's.
__device__ __forceinline__ void send_back(float& score, float& gradient, float2 note, float scale, float kept) {
  const float weight = weight_of(score, scale * kLog2E, note.x);
  gradient = weight * fmaf(gradient, scale * kept, -note.y);
  score = weight * kept;
}

// Calls work(kept), where kept(element) is dropout's factor. factor(element) gives that, if there is dropout.
template <class F, class Factor, class Work>
__device__ __forceinline__ void with_dropout(const Problem& problem, Factor factor, Work work) {
  if (F::kRich && problem.draw_key != nullptr) return work(factor);
  work([](int) { return 1.0F; });
}

// `which` is 0 for the queries, 1 for the keys and 2 for the values.
template <class F>
__device__ __forceinline__ void store_gradient(const Problem& problem, int which, int first,
                                               const TileSums (&sums)[F::kChunks], uint32_t tiles) {
#pragma unroll
  for (int chunk = 0; chunk < F::kChunks; ++chunk) {
    const uint32_t tile = tiles + chunk * kTileBytes;
    store_head_tile<typename F::T>(problem.gradients[which], problem.by_query(first), chunk, sums[chunk], tile);
    if (problem.column_sums.of[which] == nullptr) continue;
    const int64_t part = int64_t{problem.sample()} * (gridDim.x / 2) + first / kTileSide;
    sum_columns<typename F::T>(tile, problem.queries - first, problem.width - chunk * kTileSide,
                               problem.column_sums.of[which] + part * problem.column_sums.pitch +
                                   blockIdx.y * problem.width + chunk * kTileSide);
  }
}

template <class F>
__device__ __forceinline__ void send_back_to_keys(const Problem& problem, const typename F::Ring& ring, int first) {
  using T = F::T;
  const float2* notes = problem.notes + problem.head_of_all(problem.sample()) * problem.padded_queries();
  const T* biases = problem.biases_of<T>(problem.sample(), blockIdx.y);
  WeightDrop drop;
  LiveTiles live;
  TileSums dk[F::kChunks] = {};
  TileSums dv[F::kChunks] = {};
  const auto load = [&](int stage, int query) {
    load_two<F>(problem.q, problem.dy, problem.by_query(query), ring.passing(stage, 0), ring.filled(stage),
                ring.kNoteBytes);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     ring.notes(stage)),
                 "l"(notes + query), "n"(F::Ring::kNoteBytes), "r"(ring.filled(stage).address)
                 : "memory");
  };
  const auto use = [&](int stage, int query) {
    Documents<F> documents;
    documents.find(problem, query);
    if (!live.has(first) || !documents.reach(first)) return;
    with_columns(problem.queries - query, [&]<int kColumns>(Int<kColumns>) {
      Scores<kColumns> weights;
      Scores<kColumns> gradients;
      find_scores<F>(ring, stage, weights, gradients);
      mask_by_key<F>(problem, biases, weights, query, first, live.has_bias(first));
      documents.template mask<true>(problem, weights, query, first);
      with_dropout<F>(
          problem, [&](int i) { return drop_by_key(drop, query, first, i); },
          [&](auto kept) {
#pragma unroll
            for (int eighth = 0; eighth < kColumns / 8; ++eighth) {
              const uint4 words = load_shared(ring.notes(stage) + column_of_score(4 * eighth) * sizeof(float2));
              const float2 two[] = {{__uint_as_float(words.x), __uint_as_float(words.y)},
                                    {__uint_as_float(words.z), __uint_as_float(words.w)}};
#pragma unroll
              for (int i = 4 * eighth; i < 4 * eighth + 4; ++i)
                send_back(weights[i], gradients[i], two[i % 2], problem.scale, kept(i));
            }
          });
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
      max(first - problem.diagonal, 0) / kTileSide * kTileSide, problem.queries,
      [&] { load_two<F>(problem.k, problem.v, problem.by_key(first), ring.own(0), ring.own_filled()); }, load,
      [&] {
        drop = problem.drop_of(problem.sample(), blockIdx.y);
        live.find(problem, biases, first, first + 1);
      },
      use);
  store_gradient<F>(problem, 1, first, dk, ring.own(0));
  store_gradient<F>(problem, 2, first, dv, ring.own(1));
}

template <class F>
__device__ __forceinline__ void send_back_to_queries(const Problem& problem, const typename F::Ring& ring, int first) {
  using T = F::T;
  const T* biases = problem.biases_of<T>(problem.sample(), blockIdx.y);
  WeightDrop drop;
  LiveTiles live;
  Documents<F> documents;
  float2 own[2] = {};
  TileSums dq[F::kChunks] = {};
  const auto prepare = [&] {
    const float2* notes = problem.notes + problem.head_of_all(problem.sample()) * problem.padded_queries() + first;
    own[0] = notes[row_of_score(0)], own[1] = notes[row_of_score(2)];
    drop = problem.drop_of(problem.sample(), blockIdx.y);
    live.find(problem, biases, 0, problem.end_of_keys(first));
    documents.find(problem, first);
  };
  const auto use = [&](int stage, int key) {
    if (!live.has(key) || !documents.reach(key)) return;
    with_columns(problem.keys - key, [&]<int kColumns>(Int<kColumns>) {
      Scores<kColumns> weights;
      Scores<kColumns> gradients;
      find_scores<F>(ring, stage, weights, gradients);
      mask_by_query<F>(problem, biases, weights, first, key, live.has_bias(key));
      documents.template mask<false>(problem, weights, first, key);
      with_dropout<F>(
          problem, [&](int i) { return drop_by_query(drop, first, key, i); },
          [&](auto kept) {
#pragma unroll
            for (int i = 0; i < kColumns / 2; ++i)
              send_back(weights[i], gradients[i], own[i / 2 % 2], problem.scale, kept(i));
          });
      uint4 rounded[kColumns / 16];
      round_scores<T>(gradients, rounded);
      multiply_now([&] { start_weighted_sum<T>(dq, rounded, ring.passing(stage, 0)); }, dq);
    });
  };
  ring.run(
      0, problem.end_of_keys(first),
      [&] { load_two<F>(problem.q, problem.dy, problem.by_query(first), ring.own(0), ring.own_filled()); },
      [&](int stage, int key) {
        load_two<F>(problem.k, problem.v, problem.by_key(key), ring.passing(stage, 0), ring.filled(stage));
      },
      prepare, use);
  store_gradient<F>(problem, 0, first, dq, ring.own(0));
}

#endif

// Each of two warpgroups takes a tile of queries. The last tiles come first, since with causality they take longest.
template <class F>
__global__ void __launch_bounds__(2 * kGroupThreads, 2 / F::kChunks)
    attention_kernel(const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using T = F::T;
  const typename F::Ring ring{start_of_tiles()};
  const int group = own_group();
  const int top = (gridDim.x - 1 - blockIdx.x) * 2 * kTileSide;
  const int first = top + group * kTileSide;
  const int end = first < problem.queries ? problem.end_of_keys(first) : 0;
  const float factor = problem.scale * kLog2E;
  const T* biases = problem.biases_of<T>(problem.sample(), blockIdx.y);
  WeightDrop drop;
  LiveTiles live;
  Documents<F> documents;
  // Times the factor. It starts finite, so that a tile which is all hidden gives weights of 0.
  float largest[2] = {-FLT_MAX, -FLT_MAX};
  float divisors[2] = {};
  TileSums out[F::kChunks] = {};
  const auto scale_rows = [&](const float (&by)[2]) {
#pragma unroll
    for (int i = 0; i < F::kChunks * 32; ++i) out[i / 32][i % 32] *= by[i / 2 % 2];
  };
  const auto use = [&](int stage, int key) {
    if (key >= end || !live.has(key) || !documents.reach(key)) return;
    with_columns(problem.keys - key, [&]<int kColumns>(Int<kColumns>) {
      Scores<kColumns> scores;
      multiply_now([&] { start_dots<T, F::kChunks>(scores, ring.own(group), ring.passing(stage, 0)); }, scores);
      mask_by_query<F>(problem, biases, scores, first, key, live.has_bias(key));
      documents.template mask<false>(problem, scores, first, key);
      float shrink[2] = {-INFINITY, -INFINITY};
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) shrink[i / 2 % 2] = fmaxf(shrink[i / 2 % 2], scores[i]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float now = fmaxf(largest[half], __fmul_rn(largest_across_row(shrink[half]), factor));
        shrink[half] = quick_exp2(largest[half] - now);
        divisors[half] *= shrink[half];
        largest[half] = now;
      }
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i)
        divisors[i / 2 % 2] += scores[i] = weight_of(scores[i], factor, largest[i / 2 % 2]);
      with_dropout<F>(
          problem, [&](int i) { return drop_by_query(drop, first, key, i); },
          [&](auto kept) {
#pragma unroll
            for (int i = 0; i < kColumns / 2; ++i) scores[i] *= kept(i);
          });
      if (__any_sync(kFullWarp, shrink[0] != 1 || shrink[1] != 1)) scale_rows(shrink);
      uint4 weights[kColumns / 16];
      round_scores<T>(scores, weights);
      pin(out);
      multiply_now([&] { start_weighted_sum<T>(out, weights, ring.passing(stage, 1)); }, out);
    });
  };
  const auto load_queries = [&] {
    ring.own_filled().arrive_and_announce(2 * ring.kHeadBytes);
    for (int which = 0; which < 2; ++which)
      load_head_tiles<F::kChunks>(ring.own(which), problem.q, problem.by_query(top + which * kTileSide),
                                  ring.own_filled());
  };
  ring.run(
      0, problem.end_of_keys(top + kTileSide), load_queries,
      [&](int stage, int key) {
        load_two<F>(problem.k, problem.v, problem.by_key(key), ring.passing(stage, 0), ring.filled(stage));
      },
      [&] {
        drop = problem.drop_of(problem.sample(), blockIdx.y);
        live.find(problem, biases, 0, end);
        documents.find(problem, first);
      },
      use);
  if (first >= problem.queries) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float divisor = across_row(divisors[half], Plus());
    const bool sees_no_key = divisor == 0 && (F::kDocuments || problem.bias != nullptr || problem.diagonal < 0);
    divisors[half] = sees_no_key ? 0 : 1 / divisor;
    if (const int query = first + row_of_score(2 * half); query < problem.queries && threadIdx.x % 4 == 0)
      problem.statistics[problem.head_of_all(problem.sample()) * problem.queries + query] =
          sees_no_key ? INFINITY : largest[half] + log2f(divisor);
  }
  scale_rows(divisors);
#pragma unroll
  for (int chunk = 0; chunk < F::kChunks; ++chunk)
    store_head_tile<T>(problem.out, problem.by_query(first), chunk, out[chunk], ring.own(group) + chunk * kTileBytes);
  finish_stores();
#endif
}

template <class F>
__global__ void __launch_bounds__(kGroupThreads, F::kChunks == 1 ? 3 : 2)
    attention_gradient_kernel(const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const typename F::Ring ring{start_of_tiles()};
  const int first = blockIdx.x / 2 * kTileSide;
  if (blockIdx.x % 2 == 0) {
    if (first < problem.keys) send_back_to_keys<F>(problem, ring, first);
  } else if (first < problem.queries) {
    send_back_to_queries<F>(problem, ring, problem.padded_queries() - kTileSide - first);
  }
  finish_stores();
#endif
}

// A block takes one tile of the bias, and a part of the samples that share it. For each, queries and keys pass through
// the ring, and then dy and values.
template <class F>
__global__ void __launch_bounds__(kGroupThreads, 2) bias_gradient_kernel(const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using T = F::T;
  const typename F::Ring ring{start_of_tiles()};
  const int key_tiles = ceil_div(problem.keys, kTileSide);
  const int query = blockIdx.x / key_tiles * kTileSide;
  const int key = blockIdx.x % key_tiles * kTileSide;
  const int step = problem.parts_of_bias * problem.period;
  const auto sample_at = [&](int row) { return problem.sample() + row / (2 * kTileSide) * step; };
  const T* biases = problem.biases_of<T>(problem.sample(), blockIdx.y);
  TileSums scores = {};
  TileSums sums = {};
  const auto load = [&](int stage, int row) {
    const bool is_second = row / kTileSide % 2 == 1;
    const int head = blockIdx.y;
    ring.filled(stage).arrive_and_announce(2 * ring.kHeadBytes);
    load_head_tiles<F::kChunks>(ring.passing(stage, 0), is_second ? problem.dy : problem.q,
                                {sample_at(row), head, query}, ring.filled(stage));
    load_head_tiles<F::kChunks>(ring.passing(stage, 1), is_second ? problem.v : problem.k,
                                {sample_at(row), head / problem.group, key}, ring.filled(stage));
  };
  const auto use = [&](int stage, int row) {
    TileSums dots;
    multiply_now([&] { start_dots<T, F::kChunks>(dots, ring.passing(stage, 0), ring.passing(stage, 1)); }, dots);
    if (row / kTileSide % 2 == 0) {
      mask_by_query<F>(problem, biases, dots, query, key, true);
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] = dots[i];
      return;
    }
    const float2* notes = problem.notes + problem.head_of_all(sample_at(row)) * problem.padded_queries() + query;
    const float2 own[] = {notes[row_of_score(0)], notes[row_of_score(2)]};
    const WeightDrop drop = problem.drop_of(sample_at(row), blockIdx.y);
    with_dropout<F>(
        problem, [&](int i) { return drop_by_query(drop, query, key, i); },
        [&](auto kept) {
#pragma unroll
          for (int i = 0; i < 32; ++i) {
            send_back(scores[i], dots[i], own[i / 2 % 2], problem.scale, kept(i));
            sums[i] = fmaf(dots[i], problem.inverse_scale, sums[i]);
          }
        });
  };
  const int samples = key < problem.end_of_keys(query) ? ceil_div(problem.batch - problem.sample(), step) : 0;
  ring.run(0, samples * 2 * kTileSide, [&] { ring.own_filled().arrive_and_announce(0); }, load, [] {}, use);
  store_bias_gradient(problem, sums, query, key,
                      problem.of_bias + problem.head_of_all(problem.sample()) * problem.queries * problem.keys);
#endif
}

struct Strides {
  int64_t of[3];
};

// Eight threads take a query, and a block a tile of them. Beyond the last, every weight is to be 0.
template <class T, int kChunks>
__global__ void notes_kernel(const __grid_constant__ Problem problem, const T* out, const T* dy, Strides strides) {
  constexpr int kRows = kBlockThreads / 8;
  Pack<T, kPackSize> packs[2][kTileSide / kRows][kChunks] = {};
  await_inputs();
#pragma unroll
  for (int k = 0; k < kTileSide / kRows * kChunks; ++k) {
    const int query = min(blockIdx.x * kTileSide + k / kChunks * kRows + threadIdx.x / 8, problem.queries - 1);
    const int column = k % kChunks * kTileSide + threadIdx.x % 8 * kPackSize;
    if (column >= problem.width) continue;
    const int64_t offset =
        problem.sample() * strides.of[0] + blockIdx.y * strides.of[1] + query * strides.of[2] + column;
    packs[0][k / kChunks][k % kChunks] = load_pack<kPackSize>(out + offset);
    packs[1][k / kChunks][k % kChunks] = load_pack<kPackSize>(dy + offset);
  }
  const int64_t head = problem.head_of_all(problem.sample());
#pragma unroll
  for (int k = 0; k < kTileSide / kRows; ++k) {
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kChunks * kPackSize; ++i)
      dot = fmaf(static_cast<float>(packs[0][k][i / kPackSize][i % kPackSize]),
                 static_cast<float>(packs[1][k][i / kPackSize][i % kPackSize]), dot);
    for (int step = 1; step < 8; step *= 2) dot += __shfl_xor_sync(kFullWarp, dot, step);
    const int query = blockIdx.x * kTileSide + k * kRows + threadIdx.x / 8;
    if (threadIdx.x % 8 != 0) continue;
    problem.notes[head * problem.padded_queries() + query] =
        query < problem.queries ? float2{problem.statistics[head * problem.queries + query], dot * problem.scale}
                                : float2{INFINITY, 0};
  }
}

template <class... Params, class... Args>
void launch_over_samples(void (*kernel)(Problem, Params...), Grid grid, int samples, Problem problem,
                         const Args&... args) {
  constexpr int kMostInGrid = 65535;
  allow_shared_memory(kernel, grid.shared_bytes);
  for (problem.first_sample = 0; problem.first_sample < samples; problem.first_sample += kMostInGrid) {
    grid.blocks = dim3(grid.blocks.x, problem.heads, std::min(samples - problem.first_sample, kMostInGrid));
    launch(kernel, grid, problem, args...);
  }
}

template <class F>
FusedAttention::Sums run_backward(Problem problem, const FusedTask& task, const Tensor& output, const Tensor& dy,
                                  const std::array<Tensor, 3>& gradients) {
  using T = F::T;
  const unsigned query_tiles = problem.padded_queries() / kTileSide;
  const unsigned key_tiles = ceil_div(problem.keys, kTileSide);
  const Tensor notes =
      Tensor::empty({task.batch(), task.heads(), problem.padded_queries(), 2}, DType::kFloat32, dy.device());
  problem.notes = notes.data<float2>();
  problem.dy = heads_of(dy, task.inputs[0].shape, task.of_output);
  for (int i = 0; i < 3; ++i)
    problem.gradients[i] = heads_of(gradients[i], task.of_gradients[i].shape, task.of_gradients[i].layout);
  FusedAttention::Sums sums;
  if (task.queries() == task.keys()) problem.column_sums = {task, task.batch() * query_tiles, sums};
  const Shape& strides = task.of_output.strides;
  launch_over_samples(notes_kernel<T, F::kChunks>, {query_tiles}, problem.batch, problem, output.data<T>(),
                      dy.data<T>(), Strides{{strides[0], strides[1], strides[2]}});
  launch_over_samples(attention_gradient_kernel<F>,
                      {2 * std::max(query_tiles, key_tiles), kGroupThreads, F::Ring::kBytes}, problem.batch, problem);
  if (!task.bias_is_learned) return sums;
  const int64_t period = problem.period;
  problem.parts_of_bias = parts_of_samples(task.batch() / period, period * task.heads() * query_tiles * key_tiles,
                                           3 * cuda_context().sm_count);
  sums.of_bias = Tensor::empty({problem.parts_of_bias, period, task.heads(), task.queries(), task.keys()},
                               DType::kFloat32, dy.device());
  problem.of_bias = sums.of_bias.data<float>();
  launch_over_samples(bias_gradient_kernel<Form<T, F::kChunks, true>>,
                      {query_tiles * key_tiles, kGroupThreads, F::Ring::kBytes}, problem.parts_of_bias * period,
                      problem);
  return sums;
}

class WarpgroupAttention final : public FusedAttention {
  Sums run(const FusedTask& task, const Result& result, const Tensor& dy,
           const std::array<Tensor, 3>& gradients) const override {
    const auto tiles = [&](int i) {
      return heads_of(task.inputs[i].base, task.inputs[i].shape, task.inputs[i].layout);
    };
    Problem problem{ScoreRule(task), tiles(0), tiles(1), tiles(2)};
    problem.inverse_scale = 1 / problem.scale;
    problem.statistics = result.statistics.data<float>();
    problem.positions = data_or_null<int32_t>(task.rule.positions);
    Sums sums;
    const auto run_as = [&]<class F>(F) {
      if (dy.defined()) return void(sums = run_backward<F>(problem, task, result.output, dy, gradients));
      problem.out = heads_of(result.output, task.inputs[0].shape, task.of_output);
      const unsigned blocks = ceil_div(problem.queries, 2 * kTileSide);
      launch_over_samples(attention_kernel<F>, {blocks, 2 * kGroupThreads, F::Ring::kBytes}, problem.batch, problem);
    };
    with_half_type(result.output.dtype(), [&]<class T>(T) {
      if (task.rule.positions.defined())
        return task.width() > kTileSide ? run_as(Form<T, 2, false, true>()) : run_as(Form<T, 1, false, true>());
      if (task.width() > kTileSide) return run_as(Form<T, 2, true>());
      problem.draw_key != nullptr || problem.bias_strides[2] != 0 ? run_as(Form<T, 1, true>())
                                                                  : run_as(Form<T, 1, false>());
    });
    return sums;
  }
  std::string_view name() const override { return "Mezzo's warpgroup attention"; }
};

}  // namespace

std::shared_ptr<const FusedAttention> warpgroup_attention(Cuda, const FusedTask& task) {
  const bool fits = task.width() <= 2 * kTileSide && task.heads() < 1 << 16 &&
                    std::max({task.batch(), task.queries(), task.keys()}) < 1 << 23;
  return has_warpgroups() && fits ? std::make_shared<WarpgroupAttention>() : nullptr;
}

}  // namespace mezzo
