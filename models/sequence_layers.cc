#include "mezzo/models/sequence_layers.h"

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/heads.h"
#include "mezzo/models/initial_values.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/embedding/embedding.h"
#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

Tensor self_attention(const Tensor& projected, int64_t heads, const AttentionOptions& options) {
  require(projected.rank() == 3 && heads >= 1 && projected.size(2) % (3 * heads) == 0,
          "self_attention: the input must be [batch, steps, 3 * width] with a width that {} heads divide, not {}",
          heads, projected.shape());
  const auto [queries, keys, values] = split_projection(projected, heads);
  return join_heads(attention(queries, keys, values, options));
}

Embedding::Embedding(int64_t count, int64_t width) : weight(add_parameter("weight", random_normal({count, width}))) {}

Tensor Embedding::forward(const Tensor& ids) { return embedding(ids, weight); }

Lstm::Lstm(int64_t in, int64_t hidden)
    : input_weight(add_parameter("weight_ih_l0", uniform_for({4 * hidden, in}, hidden))),
      hidden_weight(add_parameter("weight_hh_l0", uniform_for({4 * hidden, hidden}, hidden))),
      input_bias(add_parameter("bias_ih_l0", uniform_for({4 * hidden}, hidden))),
      hidden_bias(add_parameter("bias_hh_l0", uniform_for({4 * hidden}, hidden))) {}

Tensor Lstm::operator()(const Tensor& x, LstmState& state) {
  return call([&] { return run(x, state); });
}

Tensor Lstm::forward(const Tensor& x) {
  LstmState state;
  return run(x, state);
}

Tensor Lstm::run(const Tensor& x, LstmState& state) const {
  LstmResult result = lstm(x, {input_weight, hidden_weight, input_bias + hidden_bias}, state);
  state = std::move(result.last);
  return result.output;
}

// The input's weight starts as Glorot's uniform values, and both biases as zeros.
MultiheadAttention::MultiheadAttention(int64_t width, int64_t heads, float dropout)
    : in_weight(add_parameter("in_proj_weight", uniform_for({3 * width, width}, std::max<int64_t>(2 * width / 3, 1)))),
      in_bias(add_parameter("in_proj_bias", Tensor::zeros({3 * width}))),
      out(add("out_proj", Linear(width, width))),
      heads_(heads),
      dropout_(dropout) {
  require(dropout >= 0 && dropout < 1, "MultiheadAttention: dropout must be at least 0 and below 1, not {}", dropout);
  require(heads >= 1 && width % heads == 0, "MultiheadAttention: {} heads do not divide a width of {}", heads, width);
  out.bias.fill(0);
}

Tensor MultiheadAttention::operator()(const Tensor& x, const AttentionOptions& options) {
  return call([&] { return run(x, x, options); });
}

Tensor MultiheadAttention::operator()(const Tensor& x, const Tensor& memory, const AttentionOptions& options) {
  return call([&] { return run(x, memory, options); });
}

Tensor MultiheadAttention::forward(const Tensor& x) { return run(x, x, {}); }

Tensor MultiheadAttention::run(const Tensor& x, const Tensor& memory, const AttentionOptions& options) {
  require(x.rank() == 3 && memory.rank() == 3, "MultiheadAttention: shapes {} and {} must be [batch, steps, width]",
          x.shape(), memory.shape());
  const int64_t width = in_weight.size(1);
  AttentionOptions own = options;
  own.dropout = is_training() ? std::max(options.dropout, dropout_) : 0;
  if (&x.impl() == &memory.impl()) return out(self_attention(linear(x, in_weight, in_bias), heads_, own));
  const auto project = [&](const Tensor& from, int64_t part) {
    return split_heads(linear(from, slice(in_weight, 0, part * width, (part + 1) * width),
                              slice(in_bias, 0, part * width, (part + 1) * width)),
                       heads_);
  };
  const Tensor queries = project(x, 0);
  const Tensor keys = project(memory, 1);
  return out(join_heads(attention(queries, keys, project(memory, 2), own)));
}

}  // namespace mezzo
