#include "mezzo/models/language_model.h"

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/ops/attention/attention.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/softmax.h"

namespace mezzo {
namespace {

// A replay cannot look. There a bad token makes the loss NaN, and blame, which runs the batch again, ends up here.
void check_tokens(const Tensor& tokens, int64_t vocabulary, std::initializer_list<int32_t> ignored) {
  if (capturing() || is_graph_read() || tokens.device().is_planned()) return;
  for (int64_t place = 0; const int64_t token : tokens.integers()) {
    require((token >= 0 && token < vocabulary) || std::ranges::count(ignored, token) > 0,
            "the token {} at place {} of row {} is outside the vocabulary of {}", token, place % tokens.size(1),
            place / tokens.size(1), vocabulary);
    ++place;
  }
}

}  // namespace

Tensor LanguageModel::Attending::operator()(size_t block, const Tensor& queries, const Tensor& keys,
                                            const Tensor& values) const {
  return cache != nullptr ? cache->attend(block, queries, keys, values)
                          : attention(queries, keys, values, {.causal = true, .positions = positions});
}

Tensor LanguageModel::checked_states(const Tensor& ids, const Attending& attending) {
  require(ids.rank() == 2 && !is_floating(ids.dtype()), "a language model takes integer ids [batch, length], not {} {}",
          name_of(ids.dtype()), ids.shape());
  require(attending.first_position() + ids.size(1) <= context_,
          "a row of {} tokens is past the model's context, a length of at most {}",
          attending.first_position() + ids.size(1), context_);
  check_tokens(ids, vocabulary_, {});
  return hidden_states(ids, attending);
}

Tensor LanguageModel::forward(const Tensor& ids) { return logits_of(checked_states(ids, {})); }

Tensor LanguageModel::operator()(const Tensor& ids, const Tensor& positions) {
  return call(ids, [this, positions](const Tensor& tokens) { return logits_of(checked_states(tokens, {positions})); });
}

Tensor LanguageModel::loss(const Tensor& ids, const Tensor& targets, const Tensor& positions) {
  require(targets.rank() == 2 && targets.shape() == ids.shape() && !is_floating(targets.dtype()),
          "the ids {} and the targets {} must both be integers [batch, length]", ids.shape(), targets.shape());
  check_tokens(targets, vocabulary_, {kIgnoredLabel, kIgnoredTarget});
  return call(ids, [this, targets, positions](const Tensor& tokens) {
    return loss_of(checked_states(tokens, {positions}), targets);
  });
}

Tensor LanguageModel::next_logits(const Tensor& ids, KeyValueCache& cache) {
  const NoGrad no_grad;
  require(ids.numel() > 0, "there must be a token to go on from");
  Tensor logits = call([&] { return logits_of(select(checked_states(ids, {.cache = &cache}), 1, -1)); });
  cache.advance(ids.size(1));
  return logits;
}

std::vector<int32_t> document_positions(const std::vector<int32_t>& row, int32_t separator) {
  std::vector<int32_t> positions(row.size());
  for (size_t i = 1; i < row.size(); ++i) positions[i] = row[i - 1] == separator ? 0 : positions[i - 1] + 1;
  return positions;
}

}  // namespace mezzo
