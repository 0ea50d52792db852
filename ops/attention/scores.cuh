// What Mezzo's attention kernels share. Four warps hold 64 rows of scores as accumulator fragments, whose layout is the
// same for mma.sync and wgmma.

#pragma once

#include <cfloat>

#include "mezzo/framework/kernels/quick_math.cuh"
#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/attention/fused.h"
#include "mezzo/ops/dropout/weight_drop.h"

namespace mezzo {

// A thread's share of 64 rows by kColumns: of each 8 columns, two neighbours in its upper row and then in its lower.
template <int kColumns>
using Scores = float[kColumns / 2];

__device__ __forceinline__ int row_of_score(int element) {
  return threadIdx.x / kWarpSize % 4 * 16 + threadIdx.x % kWarpSize / 4 + element / 2 % 2 * 8;
}
__device__ __forceinline__ int column_of_score(int element) {
  return element / 4 * 8 + threadIdx.x % 4 * 2 + element % 2;
}

// For rows of queries, in a tile that starts there.
__device__ __forceinline__ float drop_by_query(const WeightDrop& drop, int first_query, int first_key, int element) {
  return drop.factor(first_query + row_of_score(0), first_key + column_of_score(element & ~4),
                     (element & 2) + element / 4 % 2);
}
__device__ __forceinline__ float drop_by_key(const WeightDrop& drop, int first_query, int first_key, int element) {
  return drop.factor(first_query + column_of_score(element & ~4), first_key + row_of_score(0),
                     element / 4 % 2 * 2 + element / 2 % 2);
}

// Rounded, as the left side of a product: 16 columns each.
template <class T, int N>
__device__ __forceinline__ void round_scores(const float (&scores)[N], uint4 (&into)[N / 8]) {
#pragma unroll
  for (int square = 0; square < N / 8; ++square) {
    Floats<8> values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = scores[square * 8 + i];
    const Pack<T, 8> rounded = narrow<T>(values);
    into[square] = reinterpret_cast<const uint4&>(rounded);
  }
}

template <class Combine>
__device__ __forceinline__ float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kFullWarp, value, 1));
  return combine(value, __shfl_xor_sync(kFullWarp, value, 2));
}
__device__ __forceinline__ float largest_across_row(float value) {
  return across_row(value, [](float a, float b) { return fmaxf(a, b); });
}

// A task's sizes and rule, for a kernel.
struct ScoreRule {
  explicit ScoreRule(const FusedTask& task)
      : batch(task.batch()),
        heads(task.heads()),
        queries(task.queries()),
        keys(task.keys()),
        width(task.width()),
        group(task.heads() / task.inputs[1].shape[1]),
        diagonal(task.rule.causal ? task.rule.diagonal : task.keys()),
        scale(task.rule.scale),
        dropout(task.rule.dropout),
        draw_key(data_or_null<uint64_t>(task.rule.key)),
        bias(data_or_null<uint16_t>(task.bias)),
        period(task.bias.defined() ? task.bias.size(0) : 1) {
    for (int axis = 0; axis < 3 && task.bias.defined(); ++axis)
      bias_strides[axis] = task.bias.size(axis) == 1 ? 0 : strides_of(task.bias.shape())[axis];
  }

  __device__ bool hides(int query, int key) const { return key >= keys || key > query + diagonal; }
  template <class T>
  __device__ const T* biases_of(int sample, int head) const {
    return reinterpret_cast<const T*>(bias) + sample % period * bias_strides[0] + head * bias_strides[1];
  }
  __device__ WeightDrop drop_of(int sample, int head) const {
    return draw_key != nullptr ? WeightDrop(*draw_key, int64_t{sample} * heads + head, keys, dropout) : WeightDrop();
  }

  int batch;
  int heads;
  int queries;
  int keys;
  int width;
  int group;     // of heads that share their keys and values
  int diagonal;  // the last key that the first query sees
  float scale;
  float dropout;
  const uint64_t* draw_key;
  const uint16_t* bias;
  int period;
  int64_t bias_strides[3] = {};
};

// Blocks share the samples that have one bias. This is into how many parts, if each part takes `blocks` of them.
inline int parts_of_samples(int64_t samples, int64_t blocks, int64_t resident_blocks) {
  constexpr int64_t kCostOfStarting = 2;  // in samples
  const auto time_of = [&](int64_t parts) {
    return ceil_div(parts * blocks, resident_blocks) * (ceil_div(samples, parts) + kCostOfStarting);
  };
  int best = 1;
  for (int parts = 2; parts <= std::min(samples, ceil_div(4 * resident_blocks, blocks)); ++parts)
    best = time_of(parts) < time_of(best) ? parts : best;
  return best;
}

// Where kernels put the partial sums of the three gradients' columns.
struct ColumnSums {
  // Fills in `sums`, for the gradients that are laid out by position.
  ColumnSums(const FusedTask& task, int64_t parts, FusedAttention::Sums& sums) {
    const int64_t row = task.heads() * task.width();
    pitch = task.is_packed ? 3 * row : row;
    for (int i = 0; i < 3; ++i) {
      if (task.of_gradients[i].layout.strides[1] != task.width() || task.of_gradients[i].layout.strides[2] != pitch)
        continue;
      sums.of_columns[i] = task.is_packed && i > 0
                               ? sums.of_columns[0]
                               : Tensor::empty({parts, 1, pitch}, DType::kFloat32, task.inputs[0].base.device());
      of[i] = sums.of_columns[i].data<float>() + (task.is_packed ? i * row : 0);
    }
  }
  ColumnSums() = default;

  float* of[3] = {};
  int64_t pitch = 0;
};

// One tile of a part's matrix [queries, keys].
__device__ __forceinline__ void store_bias_gradient(const ScoreRule& rule, const Scores<64>& sums, int first_query,
                                                    int first_key, float* matrix) {
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int query = first_query + row_of_score(i);
    const int key = first_key + column_of_score(i);
    if (query < rule.queries && key < rule.keys) matrix[int64_t{query} * rule.keys + key] = sums[i];
  }
}

}  // namespace mezzo
