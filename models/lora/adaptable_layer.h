#pragma once

#include "mezzo/framework/module/module.h"

namespace mezzo {

// As PEFT's LoraConfig.
struct LoraOptions {
  int64_t rank = 8;
  // The adapter's result is multiplied by alpha / rank.
  float alpha = 8;
  float dropout = 0;
  // Layers, by their names or the last parts of those, such as "q_proj". With none, it is every linear layer but
  // `lm_head` and those whose weight is tied.
  std::vector<std::string> targets;
};

// A layer that may be a linear one, and so take a low-rank adapter. None of this is part of the API.
class AdaptableLayer : public Module {
 public:
  // Undefined if it is no linear layer.
  const Tensor& matrix() const { return matrix_; }
  // [in, out], as in transformers' GPT-2.
  bool is_transposed() const { return is_transposed_; }
  void set_matrix(Tensor matrix, bool is_transposed);

  void add_adapter(const LoraOptions& options);
  bool has_adapter() const { return down_ != nullptr; }
  const LoraOptions& adapter_options() const { return options_; }
  // The layer's result, given that of its own weights.
  Tensor adapted(const Tensor& x, const Tensor& result) const;
  // On the host.
  Tensor merged_matrix() const;

 private:
  class Factor;

  float scale() const { return options_.alpha / static_cast<float>(options_.rank); }

  Tensor matrix_;
  bool is_transposed_ = false;
  LoraOptions options_;
  Factor* down_ = nullptr;
  Factor* up_ = nullptr;
};

// Those that have an adapter.
std::vector<const AdaptableLayer*> adapted_layers(const Module& model);

}  // namespace mezzo
