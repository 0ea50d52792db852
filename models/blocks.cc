#include "mezzo/models/blocks.h"

#include "mezzo/framework/runtime/require.h"
#include "mezzo/models/initial_values.h"
#include "mezzo/ops/elementwise/elementwise.h"

namespace mezzo {
namespace {

NamedSequence make_attention(int64_t width, int64_t heads, const BlockStyle& style) {
  require(heads >= 1 && width % heads == 0, "{} heads do not divide a width of {}", heads, width);
  const auto attend = [heads, causal = style.causal](const Tensor& x) {
    return self_attention(x, heads, {.causal = causal});
  };
  return NamedSequence()
      .then(style.attention[0], with_normal_weights(Linear(width, 3 * width)))
      .then("heads", Lambda(attend))
      .then(style.attention[1], with_normal_weights(Linear(width, width), style.last_deviation));
}

}  // namespace

Tensor NamedSequence::forward(const Tensor& x) {
  Tensor y = x;
  for (Module* layer : layers_) y = (*layer)(y);
  return y;
}

NamedSequence make_mlp(int64_t width, const BlockStyle& style) {
  return NamedSequence()
      .then(style.mlp[0], with_normal_weights(Linear(width, 4 * width)))
      .then("act", Lambda(style.activation))
      .then(style.mlp[1], with_normal_weights(Linear(4 * width, width), style.last_deviation));
}

TransformerBlock::TransformerBlock(int64_t width, int64_t heads, const BlockStyle& style)
    : first_norm_(add(style.norms[0], LayerNorm(width, style.epsilon))),
      attention_(add("attn", make_attention(width, heads, style))),
      second_norm_(add(style.norms[1], LayerNorm(width, style.epsilon))),
      mlp_(add("mlp", make_mlp(width, style))) {}

Tensor TransformerBlock::forward(const Tensor& x) {
  const Tensor mixed = x + attention_(first_norm_(x));
  return mixed + mlp_(second_norm_(mixed));
}

}  // namespace mezzo
