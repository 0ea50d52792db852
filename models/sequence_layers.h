#pragma once

#include "mezzo/models/layers.h"
#include "mezzo/ops/attention/attention.h"
#include "mezzo/ops/lstm/lstm.h"

namespace mezzo {

// Sequences are [batch, steps, width]. Parameters have PyTorch's names and shapes.

// Takes int32 ids.
class Embedding : public Module {
 public:
  Embedding(int64_t count, int64_t width);

  Tensor weight;

 private:
  Tensor forward(const Tensor& ids) override;
};

// One layer. It gives the hidden state of every step.
class Lstm : public Module {
 public:
  Lstm(int64_t in, int64_t hidden);

  using Module::operator();
  // Starts from `state`, and leaves the last one in it.
  Tensor operator()(const Tensor& x, LstmState& state);

  Tensor input_weight;
  Tensor hidden_weight;
  Tensor input_bias;
  Tensor hidden_bias;

 private:
  Tensor forward(const Tensor& x) override;
  Tensor run(const Tensor& x, LstmState& state) const;
};

// Attention of a sequence over itself, from its queries, keys and values side by side: [batch, steps, 3 * width] gives
// [batch, steps, width].
Tensor self_attention(const Tensor& projected, int64_t heads, const AttentionOptions& options = {});

// Multi-head attention of a sequence over itself, or over another.
class MultiheadAttention : public Module {
 public:
  // `dropout` is of the attention weights, in training.
  MultiheadAttention(int64_t width, int64_t heads, float dropout = 0);

  using Module::operator();
  Tensor operator()(const Tensor& x, const AttentionOptions& options);
  Tensor operator()(const Tensor& x, const Tensor& memory, const AttentionOptions& options);

  Tensor in_weight;  // of the queries, keys and values, one above another
  Tensor in_bias;
  Linear& out;

 private:
  Tensor forward(const Tensor& x) override;
  Tensor run(const Tensor& x, const Tensor& memory, const AttentionOptions& options);

  int64_t heads_;
  float dropout_;
};

}  // namespace mezzo
