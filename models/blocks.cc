#include "mezzo/models/blocks.h"

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/heads.h"
#include "mezzo/models/initial_values.h"
#include "mezzo/ops/elementwise/elementwise.h"

namespace mezzo {
namespace {

class LayerScale : public Module {
 public:
  explicit LayerScale(int64_t width) : gain_(add_parameter("gamma", Tensor::full({width}, 1))) {}

 private:
  Tensor forward(const Tensor& x) override { return x * gain_; }

  Tensor gain_;
};

}  // namespace

class TransformerBlock::Attention : public Module {
 public:
  Attention(int64_t width, int64_t heads, const BlockStyle& style)
      : in_(add(style.attention[0], with_normal_weights(Linear(width, 3 * width)))),
        mixing_(add("heads", Lambda([heads](const Tensor& x) { return self_attention(x, heads); }))),
        out_(add(style.attention[1], with_normal_weights(Linear(width, width), style.last_deviation))),
        heads_(heads) {
    require(heads >= 1 && width % heads == 0, "{} heads do not divide a width of {}", heads, width);
  }

  Tensor run(const Tensor& x, const Attend& attend) {
    if (!attend) return out_(mixing_(in_(x)));
    return out_(mixing_.call(in_(x), [attend, heads = heads_](const Tensor& projected) {
      return join_heads(std::apply(attend, split_projection(projected, heads)));
    }));
  }

 private:
  Tensor forward(const Tensor& x) override { return run(x, {}); }

  Module& in_;
  Module& mixing_;
  Module& out_;
  int64_t heads_;
};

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
      attention_(add("attn", Attention(width, heads, style))),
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

Tensor TransformerBlock::operator()(const Tensor& x, const Attend& attend) {
  return call(x, [this, attend](const Tensor& input) { return run(input, attend); });
}

Tensor TransformerBlock::forward(const Tensor& x) { return run(x, {}); }

Tensor TransformerBlock::run(const Tensor& x, const Attend& attend) {
  const auto mix = [this, attend](const Tensor& normed) { return attention_.run(normed, attend); };
  const Tensor mixed = x + through_ends(0, attention_.call(first_norm_(x), mix));
  return mixed + through_ends(1, mlp_(second_norm_(mixed)));
}

}  // namespace mezzo
