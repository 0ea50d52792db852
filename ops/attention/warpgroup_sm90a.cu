// Flash attention with wgmma and TMA, for heads of up to 128. Scores and softmax are FP32; the weights, and the scores'
// gradient, round before they are multiplied. Backward computes the scores once by keys, once by queries, and once more
// for a learned bias, so that no sum is shared between blocks.

#include "mezzo/ops/attention/warpgroup_masks.cuh"

namespace mezzo {
namespace {

using namespace flash;

// So many blocks share an SM.
constexpr int blocks_in_forward(int chunks, bool is_rich) { return chunks == 2 && is_rich ? 1 : 2; }
constexpr int blocks_in_backward(int chunks) { return chunks == 1 ? 3 : 2; }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Calls work(Int<columns>): a tile's last few rows, such as a class token's, take a narrow product.
template <class Work>
__device__ __forceinline__ void with_columns(int rows_left, Work work) {
  rows_left <= 16 ? work(Int<16>{}) : work(Int<kTileSide>{});
}

template <class F>
__device__ __forceinline__ void load_two(const CUtensorMap& first, const CUtensorMap& second, TilePlace place,
                                         uint32_t to, Barrier barrier, int more_bytes = 0) {
  barrier.arrive_and_announce(2 * F::Ring::kHeadBytes + more_bytes);
  load_head_tiles<F::kChunks>(to, first, place, barrier);
  load_head_tiles<F::kChunks>(to + F::Ring::kHeadBytes, second, place, barrier);
}

__device__ __forceinline__ float weight_of(float score, float factor, float offset) {
  return quick_exp2(fmaf(score, factor, -offset));
}

// An offset is the rounded product of a row's largest score. If it is huge, weight_of() would leave that rounding error
// in the exponent.
__device__ __forceinline__ bool has_huge(float offset, float other) {
  constexpr float kHuge = 1024;
  const auto is_huge = [](float size) { return size >= kHuge && size < FLT_MAX; };
  return __any_sync(kFullWarp, is_huge(fabsf(offset)) || is_huge(fabsf(other)));
}

// So the scores are then multiplied first. Returns the factor that is left.
template <int N>
__device__ __forceinline__ float multiply_if(bool is_huge, float (&scores)[N], float factor) {
  // As a loop, since predicated products would take their time on the common path too.
#pragma unroll 1
  for (; is_huge; is_huge = __any_sync(kFullWarp, factor != 1)) {
#pragma unroll
    for (float& score : scores) score *= factor;
    asm volatile("mov.f32 %0, 1.0;" : "=f"(factor));
  }
  return factor;
}

// And the gradients of their weights.
template <class F, int N, class Refill>
__device__ __forceinline__ void find_scores(const typename F::Ring& ring, int stage, float (&scores)[N],
                                            float (&gradients)[N], Refill refill) {
  multiply_beside(
      refill,
      [&] {
        start_dots<typename F::T, F::kChunks>(scores, ring.own(0), ring.passing(stage, 0));
        start_dots<typename F::T, F::kChunks>(gradients, ring.own(1), ring.passing(stage, 1));
      },
      scores, gradients);
}

// Turns a score into its weight after dropout, and that weight's gradient into the dot product's.
__device__ __forceinline__ void send_back(float& score, float& gradient, float2 note, float factor, float scale,
                                          float kept) {
  const float weight = weight_of(score, factor, note.x);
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
__device__ __forceinline__ void store_gradient(const Problem& problem, int which, TilePlace place,
                                               const TileSums (&sums)[F::kChunks], uint32_t tiles) {
#pragma unroll
  for (int chunk = 0; chunk < F::kChunks; ++chunk) {
    const uint32_t tile = tiles + chunk * kTileBytes;
    store_head_tile<typename F::T>(problem.gradients[which], place, chunk, sums[chunk], tile);
    if (problem.column_sums.of[which] == nullptr) continue;
    const int64_t part = (int64_t{place.sample} * problem.padded_queries() + place.row) / kTileSide;
    sum_columns<typename F::T>(tile, problem.queries - place.row, problem.width - chunk * kTileSide,
                               problem.column_sums.of[which] + part * problem.column_sums.pitch +
                                   place.head * problem.width + chunk * kTileSide);
  }
}

template <class F>
__device__ __forceinline__ void send_back_to_keys(const Problem& problem, const typename F::Ring& ring,
                                                  TilePlace place) {
  using T = F::T;
  const int first = place.row;
  const T* biases = problem.biases_of<T>(place.sample, place.head);
  WeightDrop drop;
  LiveTiles live;
  TileSums dk[F::kChunks] = {};
  TileSums dv[F::kChunks] = {};
  const auto load = [&](int stage, int query, int round) {
    const TilePlace of_query{place.sample, place.head + round, query};
    load_two<F>(problem.q, problem.dy, of_query, ring.passing(stage, 0), ring.filled(stage), ring.kNoteBytes);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     ring.notes(stage)),
                 "l"(problem.notes_of(of_query)), "n"(F::Ring::kNoteBytes), "r"(ring.filled(stage).address)
                 : "memory");
  };
  const auto use = [&](int stage, int query, auto refill) {
    Documents<F> documents;
    documents.find(problem, place.sample, query);
    if (!live.has(first) || !documents.reach(first)) return false;
    with_columns(problem.queries - query, [&]<int kColumns>(Int<kColumns>) {
      Scores<kColumns> weights;
      Scores<kColumns> gradients;
      bool is_huge = false;
      find_scores<F>(ring, stage, weights, gradients, [&] {
        refill();
        const uint4 two = load_shared(ring.notes(stage) + threadIdx.x % kWarpSize * 2 * sizeof(float2));
        is_huge = has_huge(__uint_as_float(two.x), __uint_as_float(two.z));
      });
      mask_by_key<F>(problem, biases, weights, query, first, live.has_bias(first));
      documents.template mask<true>(problem, weights, query, first);
      const float factor = multiply_if(is_huge, weights, problem.scale * kLog2E);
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
                send_back(weights[i], gradients[i], two[i % 2], factor, problem.scale, kept(i));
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
    return true;
  };
  ring.run(
      max(first - problem.diagonal, 0) / kTileSide * kTileSide, problem.queries, problem.heads_together,
      [&] { load_two<F>(problem.k, problem.v, problem.by_key(place, first), ring.own(0), ring.own_filled()); }, load,
      [&] {
        drop = problem.drop_of(place.sample, place.head);
        live.find(problem, biases, first, first + 1);
      },
      use);
  place.head /= problem.heads_together;
  store_gradient<F>(problem, 1, place, dk, ring.own(0));
  store_gradient<F>(problem, 2, place, dv, ring.own(1));
}

template <class F>
__device__ __forceinline__ void send_back_to_queries(const Problem& problem, const typename F::Ring& ring,
                                                     TilePlace place) {
  using T = F::T;
  const int first = place.row;
  const T* biases = problem.biases_of<T>(place.sample, place.head);
  WeightDrop drop;
  LiveTiles live;
  Documents<F> documents;
  float2 own[2] = {};
  bool is_huge = false;
  TileSums dq[F::kChunks] = {};
  const auto prepare = [&] {
    const float2* notes = problem.notes_of(place);
    own[0] = notes[row_of_score(0)], own[1] = notes[row_of_score(2)];
    is_huge = has_huge(own[0].x, own[1].x);
    drop = problem.drop_of(place.sample, place.head);
    live.find(problem, biases, 0, problem.end_of_keys(first));
    documents.find(problem, place.sample, first);
  };
  const auto use = [&](int stage, int key, auto refill) {
    if (!live.has(key) || !documents.reach(key)) return false;
    with_columns(problem.keys - key, [&]<int kColumns>(Int<kColumns>) {
      Scores<kColumns> weights;
      Scores<kColumns> gradients;
      find_scores<F>(ring, stage, weights, gradients, refill);
      mask_by_query<F>(problem, biases, weights, first, key, live.has_bias(key));
      documents.template mask<false>(problem, weights, first, key);
      const float factor = multiply_if(is_huge, weights, problem.scale * kLog2E);
      with_dropout<F>(
          problem, [&](int i) { return drop_by_query(drop, first, key, i); },
          [&](auto kept) {
#pragma unroll
            for (int i = 0; i < kColumns / 2; ++i)
              send_back(weights[i], gradients[i], own[i / 2 % 2], factor, problem.scale, kept(i));
          });
      uint4 rounded[kColumns / 16];
      round_scores<T>(gradients, rounded);
      multiply_now([&] { start_weighted_sum<T>(dq, rounded, ring.passing(stage, 0)); }, dq);
    });
    return true;
  };
  ring.run(
      0, problem.end_of_keys(first), 1,
      [&] { load_two<F>(problem.q, problem.dy, place, ring.own(0), ring.own_filled()); },
      [&](int stage, int key, int) {
        load_two<F>(problem.k, problem.v, problem.by_key(place, key), ring.passing(stage, 0), ring.filled(stage));
      },
      prepare, use);
  store_gradient<F>(problem, 0, place, dq, ring.own(0));
}

#endif

// Each of two warpgroups takes a tile of queries. The last tiles come first, since with causality they take longest.
template <class F>
__global__ void __launch_bounds__(2 * kGroupThreads, blocks_in_forward(F::kChunks, F::kRich))
    attention_kernel(const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using T = F::T;
  const typename F::Ring ring{start_of_tiles()};
  const int group = own_group();
  const BlockOrder::Turn turn = problem.order.turn_of(blockIdx.x);
  const int top = ((problem.queries - 1) / (2 * kTileSide) - turn.rank) * 2 * kTileSide;
  const int first = top + group * kTileSide;
  const TilePlace place{turn.sample, turn.head, first};
  const int end = first < problem.queries ? problem.end_of_keys(first) : 0;
  const float factor = problem.scale * kLog2E;
  const T* biases = problem.biases_of<T>(place.sample, place.head);
  WeightDrop drop;
  LiveTiles live;
  Documents<F> documents;
  // Times the factor. It starts finite, so that a tile which is all hidden gives weights of 0. It is brought up to
  // date only when a thread's weights of one tile add up to too much for FP16 (lazy rescaling).
  float largest[2] = {-FLT_MAX, -FLT_MAX};
  constexpr bool kIsLazy = F::kChunks == 1;  // wider heads leave no registers for a second try
  const float most_of_tile = 1024 * (1 - problem.dropout);
  bool updates_largest = true;
  float divisors[2] = {};
  TileSums out[F::kChunks] = {};
  const auto scale_rows = [&](const float (&by)[2]) {
#pragma unroll
    for (int i = 0; i < F::kChunks * 32; ++i) out[i / 32][i % 32] *= by[i / 2 % 2];
  };
  // Returns the factor that is left.
  const auto update_largest = [&]<int N>(float (&scores)[N]) {
    float shrink[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < N; ++i) shrink[i / 2 % 2] = fmaxf(shrink[i / 2 % 2], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float now = fmaxf(largest[half], __fmul_rn(largest_across_row(shrink[half]), factor));
      shrink[half] = quick_exp2(largest[half] - now);
      divisors[half] *= shrink[half];
      largest[half] = now;
    }
    if (__any_sync(kFullWarp, shrink[0] != 1 || shrink[1] != 1)) scale_rows(shrink);
    updates_largest = has_huge(largest[0], largest[1]);
    return multiply_if(updates_largest, scores, factor);
  };
  const auto use = [&](int stage, int key, auto refill) {
    if (key >= end || !live.has(key) || !documents.reach(key)) return false;
    with_columns(problem.keys - key, [&]<int kColumns>(Int<kColumns>) {
      Scores<kColumns> scores;
      multiply_beside(
          refill, [&] { start_dots<T, F::kChunks>(scores, ring.own(group), ring.passing(stage, 0)); }, scores);
      mask_by_query<F>(problem, biases, scores, first, key, live.has_bias(key));
      documents.template mask<false>(problem, scores, first, key);
      uint4 rounded[kColumns / 16];
      float sums[2];
#pragma unroll 1
      for (bool is_current = !kIsLazy || updates_largest;; is_current = true) {
        const float left = is_current ? update_largest(scores) : factor;
        Scores<kColumns> weights;
#pragma unroll
        for (int i = 0; i < kColumns / 2; ++i) {
          weights[i] = weight_of(scores[i], left, largest[i / 2 % 2]);
          sums[i / 2 % 2] = i < 4 && i % 2 == 0 ? weights[i] : sums[i / 2 % 2] + weights[i];
        }
        with_dropout<F>(
            problem, [&](int i) { return drop_by_query(drop, first, key, i); },
            [&](auto kept) {
#pragma unroll
              for (int i = 0; i < kColumns / 2; ++i) weights[i] *= kept(i);
            });
        round_scores<T>(weights, rounded);
        if (is_current || __all_sync(kFullWarp, sums[0] + sums[1] <= most_of_tile)) break;
      }
      divisors[0] += sums[0], divisors[1] += sums[1];
      pin(out);
      multiply_now([&] { start_weighted_sum<T>(out, rounded, ring.passing(stage, 1)); }, out);
    });
    return true;
  };
  const auto load_queries = [&] {
    ring.own_filled().arrive_and_announce(2 * ring.kHeadBytes);
    for (int which = 0; which < 2; ++which)
      load_head_tiles<F::kChunks>(ring.own(which), problem.q, {place.sample, place.head, top + which * kTileSide},
                                  ring.own_filled());
  };
  ring.run(
      0, problem.end_of_keys(top + kTileSide), 1, load_queries,
      [&](int stage, int key, int) {
        load_two<F>(problem.k, problem.v, problem.by_key(place, key), ring.passing(stage, 0), ring.filled(stage));
      },
      [&] {
        drop = problem.drop_of(place.sample, place.head);
        live.find(problem, biases, 0, end);
        documents.find(problem, place.sample, first);
      },
      use);
  if (first >= problem.queries) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float divisor = across_row(divisors[half], Plus());
    const bool sees_no_key = divisor == 0 && ((F::kDocuments && problem.positions != nullptr) ||
                                              problem.bias != nullptr || problem.diagonal < 0);
    divisors[half] = sees_no_key ? 0 : 1 / divisor;
    if (const int query = first + row_of_score(2 * half); query < problem.queries && threadIdx.x % 4 == 0)
      problem.statistics[problem.head_of_all(place) * problem.queries + query] =
          sees_no_key ? INFINITY : largest[half] + log2f(divisor);
  }
  scale_rows(divisors);
#pragma unroll
  for (int chunk = 0; chunk < F::kChunks; ++chunk)
    store_head_tile<T>(problem.out, place, chunk, out[chunk], ring.own(group) + chunk * kTileBytes);
  finish_stores();
#endif
}

template <class F>
__global__ void __launch_bounds__(kGroupThreads, blocks_in_backward(F::kChunks))
    attention_gradient_kernel(const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const typename F::Ring ring{start_of_tiles()};
  const unsigned early = problem.order_of_keys.blocks();
  auto [sample, head, rank] =
      blockIdx.x < early ? problem.order_of_keys.turn_of(blockIdx.x) : problem.order.turn_of(blockIdx.x - early);
  // Otherwise the two kinds alternate, and find each other's tensors in L2.
  const bool takes_keys = early > 0 ? blockIdx.x < early : rank % 2 == 0;
  const int first = (early > 0 ? rank : rank / 2) * kTileSide;
  if (takes_keys) {
    if (first < problem.keys) send_back_to_keys<F>(problem, ring, {sample, head * problem.heads_together, first});
  } else if (first < problem.queries) {
    send_back_to_queries<F>(problem, ring, {sample, head, problem.padded_queries() - kTileSide - first});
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
  const BlockOrder::Turn turn = problem.order.turn_of(blockIdx.x);
  const int query = turn.rank / key_tiles * kTileSide;
  const int key = turn.rank % key_tiles * kTileSide;
  const TilePlace place{turn.sample, turn.head, query};
  const int step = problem.parts_of_bias * problem.period;
  const auto place_at = [&](int row) {
    return TilePlace{place.sample + row / (2 * kTileSide) * step, place.head, query};
  };
  const T* biases = problem.biases_of<T>(place.sample, place.head);
  TileSums scores = {};
  TileSums sums = {};
  const auto load = [&](int stage, int row, int) {
    const bool is_second = row / kTileSide % 2 == 1;
    ring.filled(stage).arrive_and_announce(2 * ring.kHeadBytes);
    load_head_tiles<F::kChunks>(ring.passing(stage, 0), is_second ? problem.dy : problem.q, place_at(row),
                                ring.filled(stage));
    load_head_tiles<F::kChunks>(ring.passing(stage, 1), is_second ? problem.v : problem.k,
                                problem.by_key(place_at(row), key), ring.filled(stage));
  };
  const auto use = [&](int stage, int row, auto refill) {
    TileSums dots;
    multiply_beside(
        refill, [&] { start_dots<T, F::kChunks>(dots, ring.passing(stage, 0), ring.passing(stage, 1)); }, dots);
    if (row / kTileSide % 2 == 0) {
      mask_by_query<F>(problem, biases, dots, query, key, true);
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] = dots[i];
      return true;
    }
    const float2* notes = problem.notes_of(place_at(row));
    const float2 own[] = {notes[row_of_score(0)], notes[row_of_score(2)]};
    const float factor = multiply_if(has_huge(own[0].x, own[1].x), scores, problem.scale * kLog2E);
    const WeightDrop drop = problem.drop_of(place_at(row).sample, place.head);
    with_dropout<F>(
        problem, [&](int i) { return drop_by_query(drop, query, key, i); },
        [&](auto kept) {
#pragma unroll
          for (int i = 0; i < 32; ++i) {
            send_back(scores[i], dots[i], own[i / 2 % 2], factor, problem.scale, kept(i));
            sums[i] = fmaf(dots[i], problem.inverse_scale, sums[i]);
          }
        });
    return true;
  };
  const int samples = key < problem.end_of_keys(query) ? ceil_div(problem.batch - place.sample, step) : 0;
  ring.run(0, samples * 2 * kTileSide, 1, [&] { ring.own_filled().arrive_and_announce(0); }, load, [] {}, use);
  store_bias_gradient(problem, sums, query, key,
                      problem.of_bias + problem.head_of_all(place) * problem.queries * problem.keys);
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
  const BlockOrder::Turn turn = problem.order.turn_of(blockIdx.x);
  const TilePlace place{turn.sample, turn.head, turn.rank * kTileSide};
  await_inputs();
#pragma unroll
  for (int k = 0; k < kTileSide / kRows * kChunks; ++k) {
    const int query = min(place.row + k / kChunks * kRows + static_cast<int>(threadIdx.x / 8), problem.queries - 1);
    const int column = k % kChunks * kTileSide + threadIdx.x % 8 * kPackSize;
    if (column >= problem.width) continue;
    const int64_t offset = place.sample * strides.of[0] + place.head * strides.of[1] + query * strides.of[2] + column;
    packs[0][k / kChunks][k % kChunks] = load_pack<kPackSize>(out + offset);
    packs[1][k / kChunks][k % kChunks] = load_pack<kPackSize>(dy + offset);
  }
  const int64_t head = problem.head_of_all(place);
#pragma unroll
  for (int k = 0; k < kTileSide / kRows; ++k) {
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kChunks * kPackSize; ++i)
      dot = fmaf(static_cast<float>(packs[0][k][i / kPackSize][i % kPackSize]),
                 static_cast<float>(packs[1][k][i / kPackSize][i % kPackSize]), dot);
    for (int step = 1; step < 8; step *= 2) dot += __shfl_xor_sync(kFullWarp, dot, step);
    const int query = place.row + k * kRows + threadIdx.x / 8;
    if (threadIdx.x % 8 != 0) continue;
    problem.notes[head * problem.padded_queries() + query] =
        query < problem.queries ? float2{problem.statistics[head * problem.queries + query], dot * problem.scale}
                                : float2{INFINITY, 0};
  }
}

template <class F>
void launch_with_ring(void (*kernel)(Problem), unsigned threads, const Problem& problem) {
  allow_shared_memory(kernel, F::Ring::kBytes);
  launch(kernel, {problem.order_of_keys.blocks() + problem.order.blocks(), threads, F::Ring::kBytes}, problem);
}

// For so many blocks to a head. Causal ones differ in length, and a section of them fills the GPU four times.
BlockOrder order_of(const FusedTask& task, int64_t ranks, int blocks_per_sm) {
  const int64_t section = task.rule.causal ? 4 * blocks_per_sm * cuda_context().sm_count / ranks : 1;
  return {task.batch(), task.heads(), ranks, std::max<int64_t>(section, 1)};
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
  problem.order = {task.batch(), task.heads(), query_tiles};
  launch(notes_kernel<T, F::kChunks>, {problem.order.blocks()}, problem, output.data<T>(), dy.data<T>(),
         Strides{{strides[0], strides[1], strides[2]}});
  const int64_t heads_of_keys = task.of_gradients[1].shape[1];
  const bool keys_come_first = heads_of_keys < task.heads();
  problem.heads_together = static_cast<int>(task.heads() / heads_of_keys);
  if (keys_come_first) problem.order_of_keys = {task.batch(), heads_of_keys, key_tiles};
  problem.order = order_of(task, keys_come_first ? query_tiles : 2 * std::max(query_tiles, key_tiles),
                           blocks_in_backward(F::kChunks));
  launch_with_ring<F>(attention_gradient_kernel<F>, kGroupThreads, problem);
  if (!task.bias_is_learned) return sums;
  const int64_t period = problem.period;
  problem.parts_of_bias = parts_of_samples(task.batch() / period, period * task.heads() * query_tiles * key_tiles,
                                           3 * cuda_context().sm_count);
  sums.of_bias = Tensor::empty({problem.parts_of_bias, period, task.heads(), task.queries(), task.keys()},
                               DType::kFloat32, dy.device());
  problem.of_bias = sums.of_bias.data<float>();
  problem.order = {problem.parts_of_bias * period, task.heads(), query_tiles * key_tiles};
  launch_with_ring<F>(bias_gradient_kernel<Form<T, F::kChunks, true>>, kGroupThreads, problem);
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
      problem.order = order_of(task, ceil_div(problem.queries, 2 * kTileSide), blocks_in_forward(F::kChunks, F::kRich));
      launch_with_ring<F>(attention_kernel<F>, 2 * kGroupThreads, problem);
    };
    with_half_type(result.output.dtype(), [&]<class T>(T) {
      const bool is_rich = problem.draw_key != nullptr || problem.bias_strides[2] != 0;
      if (task.width() > kTileSide) return is_rich ? run_as(Form<T, 2, true>()) : run_as(Form<T, 2, false, true>());
      if (problem.positions != nullptr) return run_as(Form<T, 1, false, true>());
      is_rich ? run_as(Form<T, 1, true>()) : run_as(Form<T, 1, false>());
    });
    return sums;
  }
  // The longest block of keys must end before the blocks of queries do, which take about two fifths of the time.
  int64_t heads_together(const FusedTask& task) const override {
    if (task.bias.defined() || task.rule.key.defined()) return 1;
    const int64_t resident = blocks_in_backward(task.width() > kTileSide ? 2 : 1) * cuda_context().sm_count;
    const int64_t blocks = task.batch() * task.heads() * ceil_div(task.keys(), kTileSide) / (task.rule.causal ? 2 : 1);
    const int64_t group = task.heads() / task.inputs[1].shape[1];
    int64_t together = std::clamp<int64_t>(4 * blocks / (5 * resident), 1, group);
    while (group % together != 0) --together;
    return together;
  }
  std::string_view name() const override { return "Mezzo's warpgroup attention"; }
};

}  // namespace

std::shared_ptr<const FusedAttention> warpgroup_attention(Cuda, const FusedTask& task) {
  const int64_t length = std::max(task.queries(), task.keys());
  const bool fits = task.width() <= 2 * kTileSide && length < 1 << 23 &&
                    task.batch() * task.heads() * ceil_div(length, kTileSide) < 1 << 30;
  return has_warpgroups() && fits ? std::make_shared<WarpgroupAttention>() : nullptr;
}

}  // namespace mezzo
