#include "mezzo/framework/graph/by_products.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/attention/attention.h"
#include "mezzo/ops/dropout/weight_drop.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/fusion/light_patterns.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/fusion/rewriting.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/masked.h"
#include "mezzo/ops/softmax/softmax.h"
#include "mezzo/ops/softmax/task.h"

namespace mezzo {
namespace {

// Returns the product of the constant factors and divisors on the way.
float step_through_scales(Chain& chain) {
  float scale = 1;
  while (true) {
    Chain next = chain;
    if ((!next.step_through(name_of(Op::kScale)) && !next.step_through(name_of(Op::kDivide))) ||
        next.origin->inputs[1].defined())
      return scale;
    chain = next;
    scale = chain.rule().op == Op::kScale ? scale * chain.rule().b : scale / chain.rule().b;
  }
}

struct WrittenScores {
  Chain chain;
  // Each with the shape of the sum that it went into.
  std::vector<std::pair<Tensor, Shape>> masks;
  Tensor is_seen;  // the condition of a where() that hides the rest
  float scale = 1;
  Tensor gains;  // one for each head, if it has any
};

// A sum may see the batch as several axes, as Swin's windows do.
bool has_same_rows(const Shape& sum, const Shape& scores) {
  return sum == scores ||
         (scores.size() == 4 && sum.size() > 4 && std::equal(scores.begin() + 1, scores.end(), sum.end() - 3));
}

// Up to the product of queries and keys.
std::optional<WrittenScores> with_masks_taken_off(const WrittenScores& scores, const Shape& shape) {
  constexpr size_t kMostMasks = 2;
  WrittenScores product = scores;
  product.scale = step_through_scales(product.chain);
  if (Chain next = product.chain; next.step_through(name_of(Op::kMultiply))) {
    const Tensor gains = unexpanded(next.origin->inputs[1], std::nullopt, std::nullopt);
    if (gains.rank() > 2 && gains.size(-1) == 1 && gains.size(-2) == 1)
      std::tie(product.chain, product.gains) = std::pair(next, gains);
  }
  if (product.chain.step_through(name_of(Op::kMatmul)) && TaskOf<BatchedGemmTask>(product.chain.passed.back()) &&
      product.chain.origin->shape == shape)
    return product;
  if (WrittenScores filled = scores; !scores.is_seen.defined() && filled.chain.step_through(name_of(Op::kWhere))) {
    Chain constant{filled.chain.origin->inputs[1]};
    while (by_product_of<MinusInfinity>(constant.reached) == nullptr) {
      if (!constant.step_through("cast")) return std::nullopt;
    }
    filled.is_seen = node_of(filled.chain.passed.back())->operands[2];
    return filled.chain.reached.shape() == shape ? with_masks_taken_off(filled, shape) : std::nullopt;
  }
  for (size_t side = 0; side < 2 && scores.masks.size() < kMostMasks; ++side) {
    WrittenScores sum = scores;
    if (!sum.chain.step_through(name_of(Op::kAdd), side, true) || !has_same_rows(sum.chain.origin->shape, shape) ||
        sum.chain.reached.numel() != numel_of(shape))
      continue;
    sum.masks.emplace_back(sum.chain.origin->inputs[1 - side], sum.chain.origin->shape);
    if (auto found = sum.masks.back().first.defined() ? with_masks_taken_off(sum, shape) : std::nullopt) return found;
  }
  return std::nullopt;
}

// Without the axes along which it only repeats.
Tensor as_added_mask(const Tensor& is_seen) {
  View view = view_of(is_seen);
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.layout.strides[axis] == 0) view.shape[axis] = 1;
  }
  return where(tensor_of(view), Tensor::zeros({}, DType::kFloat32, is_seen.device()), -INFINITY);
}

// The task of a dropout that the walk has come to, if it has.
std::optional<WeightDropTask> step_through_dropout(Chain& chain) {
  Chain next = chain;
  if (!next.step_through(name_of(Op::kDropout))) return std::nullopt;
  const TaskOf<WeightDropTask> drop(node_of(next.passed.back())->operands[1]);
  if (!drop) return std::nullopt;
  chain = next;
  return *drop;
}

// Without the transpose, which would otherwise stay between a cast and its input and be undone element by element.
Tensor keys_of(const Tensor& turned) {
  Chain chain{turned};
  if (chain.step_through("permute") && has_whole_tape(chain, chain.reached)) {
    const View given = view_of(chain.passed.back());
    View swapped = view_of(chain.reached);
    for (Shape* axes : {&swapped.shape, &swapped.layout.strides}) std::iter_swap(axes->end() - 1, axes->end() - 2);
    if (chain.passed.size() == 2 && is_same(given.base, swapped.base) && given.shape == swapped.shape &&
        given.layout == swapped.layout) {
      node_of(turned)->awaits_check = false;  // the new cast has the check
      return cast(chain.reached, turned.dtype());
    }
  }
  return transpose(turned, -1, -2);
}

// As small as they allow.
Tensor joined_masks(const WrittenScores& scores, const Shape& shape) {
  Shape widest = shape;
  for (const auto& [mask, sum] : scores.masks) widest = sum.size() > widest.size() ? sum : widest;
  Tensor total;
  for (const auto& [given, sum] : scores.masks) {
    Tensor mask = unexpanded(given, std::nullopt, std::nullopt);
    if (sum != widest && mask.rank() > 3 && mask.numel() > numel_of({mask.shape().end() - 3, mask.shape().end()}))
      mask = reshape(expand(mask, sum), widest);
    total = total.defined() ? cast(total, DType::kFloat32) + mask : mask;
  }
  return widest == shape ? as_bias(total) : reshape(expand(as_bias(total), widest), shape);
}

}  // namespace

// matmul(dropout(softmax(where(is_seen, matmul(q * scale, transposed k) * gains * scale + mask + mask, -inf))), v).
// Factors, masks and dropout are optional, and casts may stand anywhere.
Tensor rewrite_attention(const BatchedMatmulCall& call) {
  const Tensor& values = call.b;
  Chain weights{call.a};
  const std::optional<WeightDropTask> drop = step_through_dropout(weights);
  if (!may_rewrite() || values.rank() > 4 || !is_half(values.dtype()) || !weights.step_through(name_of(Op::kSoftmax)))
    return {};
  const TaskOf<SoftmaxTask> softmax(weights.passed.back());
  std::optional<WrittenScores> scores = softmax ? with_masks_taken_off({weights}, call.a.shape()) : std::nullopt;
  if (!scores) return {};
  Chain queries{scores->chain.origin->inputs[0]};
  const Tensor turned_keys = scores->chain.origin->inputs[1];
  const float scale = scores->scale * step_through_scales(queries);
  if (scale <= 0 || !std::isnormal(scale) || turned_keys.dtype() != values.dtype() ||
      queries.reached.dtype() != values.dtype() || queries.reached.size(-1) != values.size(-1) ||
      !has_whole_tape(queries, queries.reached))
    return {};

  scores->chain.passed.push_back(softmax->guard);
  scores->chain.drop_checks();
  queries.drop_checks();
  const Replacement replacement(Op::kAttention);
  const auto with_four_axes = [&](const Tensor& x) {
    return values.rank() == 4 || x.rank() < 3 ? x : reshape(x, {x.size(0), 1, x.size(1), x.size(2)});
  };
  if (scores->is_seen.defined()) scores->masks.emplace_back(as_added_mask(scores->is_seen), call.a.shape());
  const Tensor mask = scores->masks.empty() ? Tensor() : with_four_axes(joined_masks(*scores, call.a.shape()));
  const Tensor scaled =
      scores->gains.defined() ? cast(queries.reached * scores->gains, values.dtype()) : queries.reached;
  const Tensor mixed = attention_with_key(
      with_four_axes(scaled), with_four_axes(keys_of(turned_keys)), with_four_axes(values),
      {.mask = mask, .scale = scale, .dropout = drop ? drop->probability : 0}, drop ? drop->key : Tensor());
  return reshape(mixed, queries.reached.shape());
}

}  // namespace mezzo
