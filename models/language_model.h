#pragma once

#include "mezzo/framework/module/module.h"
#include "mezzo/models/key_value_cache.h"

namespace mezzo {

struct SamplingOptions {
  // It also ends where the context does.
  int64_t max_tokens = 100;
  // 0 takes the likeliest token.
  float temperature = 1;
  // Only so many of the likeliest, with 0 for all; and of those, the fewest whose probabilities add up to `top_p`.
  int64_t top_k = 0;
  float top_p = 1;
  // It ends after one of these.
  std::vector<int32_t> stop_tokens;
  uint64_t seed = 0;
};

// A decoder. It takes integer ids [batch, length], and gives each next token's logits [batch, length, vocabulary].
// `positions` are for rows of several documents, as in AttentionOptions.
class LanguageModel : public Module {
 public:
  int64_t vocabulary() const { return vocabulary_; }
  int64_t context() const { return context_; }

  using Module::operator();
  Tensor operator()(const Tensor& ids, const Tensor& positions);
  // The mean cross-entropy against the tokens that follow, as by linear_cross_entropy(). -1 and -100 are ignored.
  Tensor loss(const Tensor& ids, const Tensor& targets, const Tensor& positions = {});

  // Adds the ids to those that the cache has, and gives the logits [batch, vocabulary] that follow the last.
  Tensor next_logits(const Tensor& ids, KeyValueCache& cache);
  // The tokens that follow the prompt, in evaluation mode. From an overflow on, it runs in FP32.
  std::vector<int32_t> generate(const std::vector<int32_t>& prompt, const SamplingOptions& options = {});

 protected:
  // What the tokens of one call see.
  struct Attending {
    Tensor operator()(size_t block, const Tensor& queries, const Tensor& keys, const Tensor& values) const;
    int64_t first_position() const { return cache != nullptr ? cache->length() : 0; }

    Tensor positions;
    KeyValueCache* cache = nullptr;
  };

  LanguageModel(int64_t vocabulary, int64_t context) : vocabulary_(vocabulary), context_(context) {}

  // What the head reads.
  virtual Tensor hidden_states(const Tensor& ids, const Attending& attending) = 0;
  virtual Tensor logits_of(const Tensor& hidden) = 0;
  virtual Tensor loss_of(const Tensor& hidden, const Tensor& targets) = 0;

  static constexpr int32_t kIgnoredTarget = -100;

 private:
  Tensor forward(const Tensor& ids) override;
  Tensor checked_states(const Tensor& ids, const Attending& attending);

  int64_t vocabulary_;
  int64_t context_;
};

// For each token of a row, how many of its own document precede it. A document ends with `separator`.
std::vector<int32_t> document_positions(const std::vector<int32_t>& row, int32_t separator);

}  // namespace mezzo
