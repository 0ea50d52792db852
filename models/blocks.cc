#include "mezzo/models/blocks.h"

#include "mezzo/framework/runtime/util/require.h"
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

class LayerScale : public Module {
 public:
  explicit LayerScale(int64_t width) : gain_(add_parameter("gamma", Tensor::full({width}, 1))) {}

 private:
  Tensor forward(const Tensor& x) override { return x * gain_; }

  Tensor gain_;
};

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
      mlp_(add("mlp", make_mlp(width, style))) {
  for (const int number : {1, 2}) {
    if (style.layer_scale) ends_[number - 1].push_back(&add(fmt::format("ls{}", number), LayerScale(width)));
    if (style.drop_path > 0)
      ends_[number - 1].push_back(&add(fmt::format("drop_path{}", number), DropPath(style.drop_path)));
  }
}

Tensor TransformerBlock::through_ends(int branch, Tensor y) {
  for (Module* layer : ends_[branch]) y = (*layer)(y);
  return y;
}

Tensor TransformerBlock::forward(const Tensor& x) {
  const Tensor mixed = x + through_ends(0, attention_(first_norm_(x)));
  return mixed + through_ends(1, mlp_(second_norm_(mixed)));
}

}  // namespace mezzo
