// Biases, causality and documents on a tile of scores, and which tiles they hide whole.

#pragma once

#include "mezzo/ops/attention/warpgroup_problem.cuh"

namespace mezzo::flash {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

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
  __device__ __forceinline__ void find(const Problem& problem, int sample, int first_query) {
    if constexpr (F::kDocuments) {
      if (problem.positions == nullptr) return;
      sample_ = sample;
      const int query = first_query + static_cast<int>(threadIdx.x % kWarpSize) * 2;
      const int two[] = {problem.first_key_of(sample, query), problem.first_key_of(sample, query + 1)};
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
        if (key < problem.first_key_of(sample_, query)) scores[i] = -INFINITY;
      }
    }
  }

 private:
  int sample_ = 0;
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

#endif

}  // namespace mezzo::flash
