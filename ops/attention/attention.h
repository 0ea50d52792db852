#pragma once

#include <optional>

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

struct AttentionOptions {
  // As for masked_softmax(). It broadcasts to [batch, heads, queries, keys].
  Tensor mask;
  // Query i sees no key after key i.
  bool causal = false;
  // Of the scores; by default 1 over the root of the width.
  std::optional<float> scale;
  // The probability of dropping each weight. Pass 0 in evaluation.
  float dropout = 0;
  // With `causal`, the last query lines up with the last key, not the first with the first: the queries are the newest
  // of the keys, as with a cache. PyTorch calls it causal_lower_right.
  bool lower_right = false;
  // With `causal`, for documents that are packed into rows: integers [batch, queries] that say how many tokens of its
  // own document precede each query. It sees no key before those.
  Tensor positions;
};

// Scaled dot-product attention of [batch, heads, queries, width] over keys and values [batch, heads, keys, width].
// These may have fewer heads, each of which then serves a run of the queries' heads (grouped-query attention).
// Scores and softmax are FP32. A query that sees no key gives zeros.
Tensor attention(const Tensor& queries, const Tensor& keys, const Tensor& values, const AttentionOptions& options = {});

}  // namespace mezzo
