#include "mezzo/models/onnx/node.h"

#include "mezzo/ops/attention/attention.h"
#include "mezzo/ops/dropout/dropout.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/index/rearrange.h"
#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/masked.h"
#include "mezzo/ops/softmax/softmax.h"

namespace mezzo {

namespace {

// To be added to the scores. One of bool is true for the keys that are seen.
OnnxValue additive_mask(const NodeCall& call) {
  const Tensor given = call[0].compact();
  return call[0].with(given.dtype() == DType::kBool ? log(given) : as_bias(cast(given, DType::kFloat32)));
}

Tensor compact_mask_at(const NodeCall& call, size_t input) {
  if (!call.has(input)) return {};
  const Tensor mask = call[input].compact(plain_order(call[input].rank()));
  return mask.dtype() == DType::kBool ? log(mask) : mask;
}

// transformers writes causality out as a mask, of which the kernels would have to read every tile.
AttentionOptions options_for_mask(const NodeCall& call, const Tensor& queries, const Tensor& keys) {
  const bool is_causal = call.has(3) && call[3].is_causal_mask() && queries.rank() == 4 && keys.rank() == 4 &&
                         broadcast_shape(call[3].shape(), {queries.size(0), queries.size(1), 1, 1}) ==
                             Shape{queries.size(0), queries.size(1), queries.size(2), keys.size(2)};
  return is_causal ? AttentionOptions{.causal = true} : AttentionOptions{compact_mask_at(call, 3)};
}

Tensor in_heads(const Tensor& x, int64_t heads) {
  return x.rank() == 3 ? transpose(reshape(x, {x.size(0), x.size(1), heads, heads > 0 ? x.size(2) / heads : 0}), 1, 2)
                       : x;
}

Tensor without_heads(const Tensor& x) {
  return reshape(transpose(x, 1, 2), {x.size(0), x.size(2), x.size(1) * x.size(3)});
}

Tensor with_heads_repeated(const Tensor& x, int64_t heads) {
  if (x.rank() != 4 || x.size(1) == heads || x.size(1) == 0) return x;
  return reshape(expand(unsqueeze(x, 2), {x.size(0), x.size(1), heads / x.size(1), x.size(2), x.size(3)}),
                 {x.size(0), heads, x.size(2), x.size(3)});
}

// What attention() does not take, step by step. Returns the scores after each of ONNX's four stages, and the result.
std::vector<Tensor> attention_stages(const Tensor& queries, const Tensor& keys, const Tensor& values,
                                     const AttentionOptions& options, const NodeCall& call) {
  const float cap = call.real("softcap", 0);
  const int64_t heads = queries.rank() == 4 ? queries.size(1) : 0;
  Tensor product =
      cast(matmul(queries * options.scale.value_or(1), transpose(with_heads_repeated(keys, heads), -1, -2)),
           DType::kFloat32);
  if (call.on_scores) product = call.on_scores(product);
  const Tensor capped = cap > 0 ? tanh(product / cap) * cap : product;
  Tensor mask = options.mask.defined() ? options.mask : Tensor::zeros({}, DType::kFloat32, queries.device());
  if (options.causal) {
    const auto places = [&](const Tensor& x) { return arange(0, static_cast<double>(x.size(-2)), 1, x.device()); };
    mask = mask + log(places(keys) <= unsqueeze(places(queries), 1));
  }
  // Only -inf hides a key. A row with nothing but a very low mask still gets weights.
  const Tensor is_seen = 1 - (mask <= -INFINITY);
  const Tensor weights = masked_softmax(capped + where(is_seen, mask, 0), log(is_seen));
  return {product, capped, capped + mask, weights,
          matmul(dropout(weights, options.dropout), with_heads_repeated(values, heads))};
}

bool suits_attention(const Tensor& queries, const Tensor& keys, const Tensor& values, const AttentionOptions& options) {
  const Shape scores = queries.rank() == 4 && keys.rank() == 4
                           ? Shape{queries.size(0), queries.size(1), queries.size(2), keys.size(2)}
                           : Shape();
  return !scores.empty() && keys.shape() == values.shape() && keys.size(0) == queries.size(0) &&
         keys.size(1) <= queries.size(1) && options.scale > 0 && options.dropout < 1 &&
         (!options.mask.defined() || broadcast_shape(options.mask.shape(), scores) == scores);
}

OnnxValues attention_value(const NodeCall& call) {
  const Tensor queries = in_heads(call[0].plain(), call.integer("q_num_heads", 0));
  const auto after_past = [&](size_t input) {
    const Tensor own = in_heads(call[input].plain(), call.integer("kv_num_heads", 0));
    return call.has(input + 3) ? concatenate({call[input + 3].plain(), own}, 2) : own;
  };
  const Tensor keys = after_past(1);
  const Tensor values = after_past(2);
  require(queries.rank() == 4 && keys.rank() == 4 && values.rank() == 4, "its inputs must have three or four axes");
  AttentionOptions options =
      call.has(4) || call.wants(3) ? AttentionOptions{compact_mask_at(call, 3)} : options_for_mask(call, queries, keys);
  options.causal = options.causal || call.flag("is_causal");
  options.scale = call.real("scale", 1 / std::sqrt(static_cast<float>(queries.size(3))));
  if (call.has(3) && call[3].rank() > 0 && call[3].size(-1) < keys.size(2) && (call[3].size(-1) > 1 || call.opset > 23))
    options.mask =
        pad(expand(options.mask, call[3].shape()), {0, keys.size(2) - call[3].size(-1)}, PadMode::kConstant, -INFINITY);
  // The queries then come after the past.
  if (options.causal && call.has(4)) {
    const auto past = static_cast<double>(call[4].size(2));
    const Tensor seen = arange(0, static_cast<double>(keys.size(2)), 1, call.device) <=
                        unsqueeze(arange(past, past + static_cast<double>(queries.size(2)), 1, call.device), 1);
    options.mask = options.mask.defined() ? options.mask + log(seen) : log(seen);
    options.causal = false;
  }
  const auto as_given = [&](const Tensor& y) { return call[0].rank() == 3 ? without_heads(y) : y; };
  if (call.real("softcap", 0) == 0 && !call.wants(3) && !call.on_scores &&
      suits_attention(queries, keys, values, options))
    return {as_given(attention(queries, keys, values, options)), keys, values};
  const std::vector<Tensor> stages = attention_stages(queries, keys, values, options, call);
  return {as_given(stages[4]), keys, values,
          stages[std::clamp<int64_t>(call.integer("qk_matmul_output_mode", 0), 0, 3)]};
}

// Its inputs are the queries, the transposed keys, the values, the mask, the two factors and dropout's ratio.
OnnxValue restored_attention(NodeCall& call) {
  const Tensor queries = call[0].plain();
  const Tensor keys = call[1].dense(with_last(plain_order(call[1].rank()), {call[1].rank() - 2}));
  const Tensor values = call[2].plain();
  AttentionOptions options = options_for_mask(call, queries, keys);
  options.scale = call.real_at(4) * call.real_at(5);
  options.dropout = call.is_training && call.has(6) ? call.real_at(6) : 0;
  return suits_attention(queries, keys, values, options) ? attention(queries, keys, values, options)
                                                         : attention_stages(queries, keys, values, options, call)[4];
}

OnnxValue rotary_value(const NodeCall& call) {
  const Tensor x = in_heads(call[0].plain(), call.integer("num_heads", 0));
  require(x.rank() == 4, "its input must have three or four axes");
  const int64_t width =
      call.integer("rotary_embedding_dim", 0) > 0 ? call.integer("rotary_embedding_dim", 0) : x.size(3);
  const auto table = [&](size_t input) {
    const Tensor rows = call.has(3) ? index_select(call[input].plain(), 0, call[3].plain()) : call[input].plain();
    return cast(unsqueeze(slice(rows, -1, 0, width / 2), -3), x.dtype());
  };
  const Tensor cosines = table(1);
  const Tensor sines = table(2);
  const int axis = call.flag("interleaved") ? 4 : 3;
  Shape pairs = {x.size(0), x.size(1), x.size(2), width / 2};
  pairs.insert(pairs.begin() + axis, 2);
  const Tensor turning = reshape(slice(x, 3, 0, width), pairs);
  const Tensor first = select(turning, axis, 0);
  const Tensor second = select(turning, axis, 1);
  Tensor y = reshape(stack({first * cosines - second * sines, first * sines + second * cosines}, axis),
                     {x.size(0), x.size(1), x.size(2), width});
  if (width < x.size(3)) y = concatenate({y, slice(x, 3, width, x.size(3))}, 3);
  return call[0].rank() == 3 ? without_heads(y) : y;
}

}  // namespace

OnnxOps attention_ops() {
  return {
      {"Attention", {attention_value, 6, 4}},
      {".Attention", {restored_attention, 7}},
      {".AdditiveMask", {additive_mask, 1}},
      {"RotaryEmbedding", {rotary_value, 4}},
  };
}

}  // namespace mezzo
