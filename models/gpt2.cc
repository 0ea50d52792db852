#include "mezzo/models/gpt2.h"

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/blocks.h"
#include "mezzo/models/chunked_loss.h"
#include "mezzo/models/entries.h"
#include "mezzo/models/initial_values.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/embedding/embedding.h"
#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/softmax.h"

namespace mezzo {

Gpt2::Gpt2(const Gpt2Options& options)
    : LanguageModel(options.vocabulary, options.context),
      tokens_(add("wte", with_normal_weights(Embedding(options.vocabulary, options.width)))),
      positions_(add("wpe", with_normal_weights(Embedding(options.context, options.width)))),
      blocks_(add("h", Sequential())),
      norm_(add("ln_f", LayerNorm(options.width))) {
  const BlockStyle style{{"ln_1", "ln_2"},
                         {"c_attn", "c_proj"},
                         {"c_fc", "c_proj"},
                         gelu_tanh,
                         1e-5F,
                         0.02F / std::sqrt(2 * static_cast<float>(options.depth))};
  for (int64_t i = 0; i < options.depth; ++i) blocks_.append(TransformerBlock(options.width, options.heads, style));
}

// The residual stream has the tokens' type.
Tensor Gpt2::hidden_states(const Tensor& ids, const Attending& attending) {
  const Tensor tokens = tokens_(ids);
  const int64_t first = attending.first_position();
  const Tensor places = attending.positions.defined() ? positions_(attending.positions)
                                                      : slice(positions_.weight, 0, first, first + ids.size(1));
  return norm_(blocks_.call(tokens + cast(places, tokens.dtype()), [this, attending](Tensor stream) {
    for (size_t i = 0; Module* block : blocks_.layers())
      stream = static_cast<TransformerBlock&>(*block)(stream, std::bind_front(attending, i++));
    return stream;
  }));
}

Tensor Gpt2::logits_of(const Tensor& hidden) { return linear(hidden, tokens_.weight); }

Tensor Gpt2::loss_of(const Tensor& hidden, const Tensor& targets) {
  return linear_cross_entropy(hidden, tokens_.weight, targets, {.ignored_label = kIgnoredTarget});
}

Checkpoint Gpt2::from_transformers(Checkpoint weights) {
  constexpr std::string_view kPrefix = "transformer.";
  for (auto& [given, tensor] : std::exchange(weights.tensors, {})) {
    // The causal masks, and a second name for the tokens' table.
    if (given.ends_with(".attn.bias") || given.ends_with(".attn.masked_bias") || given == "lm_head.weight") continue;
    const std::string name = given.substr(given.starts_with(kPrefix) ? kPrefix.size() : 0);
    const bool is_matrix = name.starts_with("h.") && tensor.shape.size() == 2;
    weights.tensors[name] = std::move(tensor);
    if (is_matrix) weights.set(name, transpose(weights.get(name), 0, 1));
  }
  return weights;
}

Gpt2Options Gpt2::options_of(const Checkpoint& weights) {
  const Tensor positions = weights.get("wpe.weight");
  require(positions.rank() == 2, "{}: wpe.weight must be a matrix", weights.source);
  Gpt2Options options{weights.get("wte.weight").size(0), positions.size(0), positions.size(1), 0,
                      std::max<int64_t>(positions.size(1) / 64, 1)};
  while (weights.tensors.contains(fmt::format("h.{}.ln_1.weight", options.depth))) ++options.depth;
  return options;
}

Tensor next_token_loss(const Tensor& logits, const Tensor& targets) {
  return cross_entropy(reshape(logits, {-1, logits.size(-1)}), reshape(targets, {-1}));
}

std::list<ModelEntry> gpt2_entries() {
  std::list<ModelEntry> entries;
  for (const auto& [name, width, depth] :
       {std::tuple{"gpt2", 768, 12}, {"gpt2_medium", 1024, 24}, {"gpt2_large", 1280, 36}}) {
    const Gpt2Options options{.width = width, .depth = depth, .heads = width / 64};
    entries.push_back(
        {.name = name,
         .build = [options](const ModelCard&) { return std::make_unique<Gpt2>(options); },
         .image_size = 0,
         .benchmark = {0, depth > 12 ? 8 : 16},
         .wants_adamw = true,
         .vocabulary = options.vocabulary,
         .context = options.context,
         .parameters = (options.vocabulary + options.context + 2) * width + depth * transformer_block_size(width)});
  }
  return entries;
}

}  // namespace mezzo
