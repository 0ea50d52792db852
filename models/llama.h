#pragma once

#include <filesystem>

#include "mezzo/models/language_model.h"
#include "mezzo/models/sequence_layers.h"

namespace mezzo {

// Rotary position embedding, with transformers' ways to stretch it over a longer context.
struct RotaryOptions {
  enum class Scaling : uint8_t { kNone, kLinear, kLlama3, kYarn };

  double theta = 10'000;
  Scaling scaling = Scaling::kNone;
  double factor = 1;
  int64_t original_context = 0;
  // Frequencies that turn fewer times than this over the original context are divided by the factor, and those that
  // turn more often than that stay. Llama 3 calls them low_freq_factor and high_freq_factor, and YaRN beta_slow and
  // beta_fast.
  double few_turns = 1;
  double many_turns = 4;
  double attention_factor = 1;
};

// The defaults are those of SmolLM2 with 135M parameters.
struct LlamaOptions {
  // Qwen 2 has biases on queries, keys and values, and Qwen 3 normalises each head's queries and keys.
  enum class Family : uint8_t { kLlama, kQwen2, kQwen3 };

  Family family = Family::kLlama;
  int64_t vocabulary = 49'152;
  int64_t context = 8192;
  int64_t width = 576;
  int64_t depth = 30;
  int64_t heads = 9;
  int64_t key_value_heads = 3;
  int64_t head_width = 64;
  int64_t mlp_width = 1536;
  bool ties_head = true;
  RotaryOptions rotary = {.theta = 100'000};
  float epsilon = 1e-5F;
  bool attention_bias = false;
  bool mlp_bias = false;
  // -1 for none. As in PyTorch, looking up the padding token sends its row no gradient.
  int32_t padding_token = -1;
  int32_t start_token = -1;
  std::vector<int32_t> stop_tokens;
};

// Llama 3, Qwen 2.5, Qwen 3 and SmolLM2, under transformers' names.
class Llama : public LanguageModel {
 public:
  explicit Llama(const LlamaOptions& options = {});

  // From transformers' folder, or "hf:OWNER/NAME". Throws InvalidInput with a config key that Mezzo does not implement.
  static Llama load(const std::string& source, const std::function<void(const std::string&)>& on_notice = {});
  // A folder that transformers loads, in FP32, with any adapters merged.
  void save(const std::filesystem::path& folder) const;
  const LlamaOptions& options() const { return options_; }

 private:
  class Decoder;

  Tensor hidden_states(const Tensor& ids, const Attending& attending) override;
  Tensor logits_of(const Tensor& hidden) override { return head_(hidden); }
  Tensor loss_of(const Tensor& hidden, const Tensor& targets) override;

  LlamaOptions options_;
  Decoder& decoder_;
  Linear& head_;
};

}  // namespace mezzo
