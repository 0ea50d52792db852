#pragma once

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Dropout of one head's attention weights. Kernels draw each up to three times, so a draw must be cheap. The four
// weights of queries {q, q + 8} and keys {k, k + 8} lie in one thread, whichever way round it holds the scores. They
// share a hash, the folded halves of a wide product as in Philox's rounds, and each multiplies that once more.
class WeightDrop {
 public:
  WeightDrop() = default;
  // `head` counts through all samples.
  constexpr WeightDrop(uint64_t key, int64_t head, int64_t keys, float probability)
      : start_(static_cast<uint32_t>(random_bits(key, head))),
        row_step_(static_cast<uint32_t>(keys) * kStep),
        threshold_(static_cast<uint32_t>(probability * 0x1p32F)),
        factor_(1 / (1 - probability)) {}

  // `query` and `key` are q and k, and `corner` is 2 for the later query plus 1 for the later key.
  constexpr float factor(int query, int key, int corner) const {
    const uint64_t product = uint64_t{start_ + query * row_step_ + key * kStep} * 0xD2511F53U;
    const uint32_t mixer = corner == 0   ? 0xCD9E8D57U
                           : corner == 1 ? 0x85EBCA6BU
                           : corner == 2 ? 0xC2B2AE35U
                                         : 0x27D4EB2FU;
    return static_cast<uint32_t>(product ^ product >> 32) * mixer < threshold_ ? 0 : factor_;
  }
  constexpr float factor(int query, int key) const {
    return factor(query & ~8, key & ~8, query / 8 % 2 * 2 + key / 8 % 2);
  }

 private:
  static constexpr uint32_t kStep = 0x9E3779B9U;

  uint32_t start_ = 0;
  uint32_t row_step_ = 0;
  uint32_t threshold_ = 0;
  float factor_ = 1;
};

// Fills in FP32 [batch, heads, queries, keys].
void weight_drop_factors(Cpu, const Tensor& key, float probability, const Tensor& out);
void weight_drop_factors(Cuda, const Tensor& key, float probability, const Tensor& out);

// Those factors, pending.
struct WeightDropTask {
  Tensor compute() const;

  Tensor key;
  float probability;
  Shape shape;  // of three or four axes
};

}  // namespace mezzo
