#pragma once

#include "mezzo/framework/io/checkpoint.h"
#include "mezzo/models/language_model.h"
#include "mezzo/models/sequence_layers.h"

namespace mezzo {

// The defaults are those of the model with 124M parameters.
struct Gpt2Options {
  int64_t vocabulary = 50'257;
  int64_t context = 1024;
  int64_t width = 768;
  int64_t depth = 12;
  int64_t heads = 12;
};

// It has no dropout. Its names are those of transformers, and its matrices are [out, in].
class Gpt2 : public LanguageModel {
 public:
  explicit Gpt2(const Gpt2Options& options = {});

  // Weights as transformers saves them, which are [in, out], in the form that restore() takes.
  static Checkpoint from_transformers(Checkpoint weights);
  // The sizes of weights in that form, with heads of 64.
  static Gpt2Options options_of(const Checkpoint& weights);

 private:
  Tensor hidden_states(const Tensor& ids, const Attending& attending) override;
  Tensor logits_of(const Tensor& hidden) override;
  Tensor loss_of(const Tensor& hidden, const Tensor& targets) override;

  Embedding& tokens_;
  Embedding& positions_;
  Sequential& blocks_;
  Module& norm_;
};

// The mean cross-entropy of logits [batch, length, vocabulary] against ids [batch, length].
Tensor next_token_loss(const Tensor& logits, const Tensor& targets);

}  // namespace mezzo
