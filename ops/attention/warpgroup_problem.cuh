// What the warpgroup kernels are compiled for, and what they are given.

#pragma once

#include "mezzo/ops/attention/block_order.cuh"
#include "mezzo/ops/attention/tiles.cuh"

namespace mezzo::flash {

// With kRich, a kernel also has dropout and a bias for each query, which cost registers. With kDocuments it may
// have the rule's positions.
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
  __device__ int64_t head_of_all(TilePlace place) const { return int64_t{place.sample} * heads + place.head; }
  __device__ const float2* notes_of(TilePlace place) const {
    return notes + head_of_all(place) * padded_queries() + place.row;
  }
  __device__ TilePlace by_key(TilePlace of_query, int row) const {
    return {of_query.sample, by_group.quotient(of_query.head), row};
  }
  // Of the keys that a tile of queries sees.
  __device__ int end_of_keys(int first_query) const { return min(keys, first_query + kTileSide + diagonal); }
  __device__ int first_key_of(int sample, int query) const {
    query = min(query, queries - 1);
    return query + diagonal - min(max(positions[int64_t{sample} * queries + query], -1), keys);
  }

  CUtensorMap q, k, v, out, dy, gradients[3];
  Divisor by_group = Divisor(group);
  BlockOrder order = BlockOrder();
  // In backward, a block of keys adds up the gradients from so many heads. If they are several, such blocks take long,
  // and so come before the others.
  int heads_together;
  BlockOrder order_of_keys = BlockOrder();
  float inverse_scale;
  float* statistics;  // for each query: the base-2 logarithm of its softmax's divisor
  // For each of the padded queries: that, and the dot product of its output and dy times the scale.
  float2* notes;
  ColumnSums column_sums;  // a part for each sample and tile
  float* of_bias;
  int parts_of_bias;
  const int32_t* positions;
};

}  // namespace mezzo::flash
