#include "mezzo/models/llama.h"

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/chunked_loss.h"
#include "mezzo/models/entries.h"
#include "mezzo/models/heads.h"
#include "mezzo/models/initial_values.h"
#include "mezzo/models/rotary.h"
#include "mezzo/ops/elementwise/elementwise.h"

namespace mezzo {
namespace {

using Family = LlamaOptions::Family;

// What a block gets beside the stream.
struct BlockPass {
  Rotation rotate;
  std::function<Tensor(const Tensor&, const Tensor&, const Tensor&)> attend;
};

// A layer that runs only with a BlockPass.
class PassLayer : public Module {
 public:
  Tensor operator()(const Tensor& x, const BlockPass& pass) {
    return call(x, [this, pass](const Tensor& input) { return run(input, pass); });
  }

 private:
  virtual Tensor run(const Tensor& x, const BlockPass& pass) = 0;
  Tensor forward(const Tensor&) override { fail("{} runs only as a part of its model", path()); }
};

Linear projection(int64_t in, int64_t out, bool bias) { return with_normal_weights(Linear(in, out, {bias})); }

class LlamaAttention : public PassLayer {
 public:
  explicit LlamaAttention(const LlamaOptions& options) : head_width_(options.head_width) {
    const bool bias = options.attention_bias || options.family == Family::kQwen2;
    queries_ = &add("q_proj", projection(options.width, options.heads * head_width_, bias));
    keys_ = &add("k_proj", projection(options.width, options.key_value_heads * head_width_, bias));
    values_ = &add("v_proj", projection(options.width, options.key_value_heads * head_width_, bias));
    out_ = &add("o_proj", projection(options.heads * head_width_, options.width, options.attention_bias));
    if (options.family != Family::kQwen3) return;
    query_norm_ = &add("q_norm", RmsNorm(head_width_, options.epsilon));
    key_norm_ = &add("k_norm", RmsNorm(head_width_, options.epsilon));
  }

 private:
  Tensor run(const Tensor& x, const BlockPass& pass) override {
    const auto heads = [&](Module& project, Module* norm, bool rotates) {
      Tensor y = project(x);
      y = reshape(y, {x.size(0), x.size(1), y.size(2) / head_width_, head_width_});
      if (norm != nullptr) y = (*norm)(y);
      return transpose(rotates ? pass.rotate(y) : y, 1, 2);
    };
    const Tensor queries = heads(*queries_, query_norm_, true);
    const Tensor keys = heads(*keys_, key_norm_, true);
    return (*out_)(join_heads(pass.attend(queries, keys, heads(*values_, nullptr, false))));
  }

  int64_t head_width_;
  Module* queries_;
  Module* keys_;
  Module* values_;
  Module* out_;
  Module* query_norm_ = nullptr;
  Module* key_norm_ = nullptr;
};

class SwiGlu : public Module {
 public:
  explicit SwiGlu(const LlamaOptions& options)
      : gate_(add("gate_proj", projection(options.width, options.mlp_width, options.mlp_bias))),
        up_(add("up_proj", projection(options.width, options.mlp_width, options.mlp_bias))),
        down_(add("down_proj", projection(options.mlp_width, options.width, options.mlp_bias))) {}

 private:
  Tensor forward(const Tensor& x) override {
    const Tensor gate = silu(gate_(x));
    return down_(gate * up_(x));
  }

  Module& gate_;
  Module& up_;
  Module& down_;
};

class LlamaBlock : public PassLayer {
 public:
  explicit LlamaBlock(const LlamaOptions& options)
      : first_norm_(add("input_layernorm", RmsNorm(options.width, options.epsilon))),
        attention_(add("self_attn", LlamaAttention(options))),
        second_norm_(add("post_attention_layernorm", RmsNorm(options.width, options.epsilon))),
        mlp_(add("mlp", SwiGlu(options))) {}

 private:
  Tensor run(const Tensor& x, const BlockPass& pass) override {
    const Tensor mixed = x + attention_(first_norm_(x), pass);
    return mixed + mlp_(second_norm_(mixed));
  }

  Module& first_norm_;
  PassLayer& attention_;
  Module& second_norm_;
  Module& mlp_;
};

int64_t llama_size(const LlamaOptions& options) {
  const int64_t projected = (options.heads + 2 * options.key_value_heads) * options.head_width;
  const int64_t block = options.width * (projected + options.heads * options.head_width + 3 * options.mlp_width + 2) +
                        (options.family == Family::kQwen2 ? projected : 0);
  return ((options.ties_head ? 1 : 2) * options.vocabulary + 1) * options.width + options.depth * block;
}

LlamaOptions checked(const LlamaOptions& options) {
  require(std::min({options.vocabulary, options.context, options.width, options.depth, options.heads,
                    options.key_value_heads, options.head_width, options.mlp_width}) >= 1,
          "Llama: every size must be 1 or more");
  require(options.heads % options.key_value_heads == 0 && options.head_width % 2 == 0,
          "Llama: {} heads of keys and values must divide the {} heads, whose width of {} must be even",
          options.key_value_heads, options.heads, options.head_width);
  return options;
}

}  // namespace

class Llama::Decoder : public Module {
 public:
  explicit Decoder(const LlamaOptions& options)
      : tokens(add("embed_tokens", with_normal_weights(Embedding(options.vocabulary, options.width)))),
        blocks_(add("layers", Sequential())),
        norm_(add("norm", RmsNorm(options.width, options.epsilon))),
        rotary_(options.rotary, options.head_width),
        padding_token_(static_cast<float>(options.padding_token)) {
    for (int64_t i = 0; i < options.depth; ++i) blocks_.append(LlamaBlock(options));
  }

  // The residual stream has the tokens' type.
  Tensor run(const Tensor& ids, const Attending& attending) {
    Tensor stream = tokens(ids);
    if (padding_token_ >= 0 && is_recording(stream))
      stream = where(reshape(ids.to(DType::kFloat32) - padding_token_, {ids.size(0), ids.size(1), 1}), stream,
                     stream.detach());
    // Scores depend on distances alone, so packed documents need no rotation of their own.
    const Rotation rotation = rotary_.at(attending.first_position(), ids.size(1), ids.device());
    return norm_(blocks_.call(stream, [this, rotation, attending](Tensor x) {
      for (size_t i = 0; Module* block : blocks_.layers())
        x = static_cast<PassLayer&>(*block)(x, {rotation, std::bind_front(attending, i++)});
      return x;
    }));
  }

  Embedding& tokens;

 private:
  Tensor forward(const Tensor& ids) override { return run(ids, {}); }

  Sequential& blocks_;
  Module& norm_;
  RotaryTables rotary_;
  float padding_token_;
};

Llama::Llama(const LlamaOptions& options)
    : LanguageModel(options.vocabulary, options.context),
      options_(checked(options)),
      decoder_(add("model", Decoder(options))),
      head_(add("lm_head", options.ties_head ? Linear(decoder_.tokens.weight)
                                             : projection(options.width, options.vocabulary, false))) {}

Tensor Llama::hidden_states(const Tensor& ids, const Attending& attending) {
  return decoder_.call(ids, [this, attending](const Tensor& tokens) { return decoder_.run(tokens, attending); });
}

Tensor Llama::loss_of(const Tensor& hidden, const Tensor& targets) {
  const CrossEntropyOptions options{.ignored_label = kIgnoredTarget};
  if (head_.has_adapter()) return cross_entropy(head_(hidden), targets, options);
  return head_.call(hidden,
                    [=, this](const Tensor& x) { return linear_cross_entropy(x, head_.weight, targets, options); });
}

std::list<ModelEntry> llama_entries() {
  const RotaryOptions of_qwen{.theta = 1e6};
  const std::tuple<const char*, LlamaOptions> all[] = {
      {"smollm2_135m", {}},
      {"qwen2_0.5b", {Family::kQwen2, 151'936, 32'768, 896, 24, 14, 2, 64, 4864, true, of_qwen, 1e-6F}},
      {"qwen2_1.5b", {Family::kQwen2, 151'936, 32'768, 1536, 28, 12, 2, 128, 8960, true, of_qwen, 1e-6F}},
      {"llama3_1b",
       {Family::kLlama,
        128'256,
        131'072,
        2048,
        16,
        32,
        8,
        64,
        8192,
        true,
        {5e5, RotaryOptions::Scaling::kLlama3, 32, 8192}}},
      {"llama3_8b",
       {Family::kLlama,
        128'256,
        131'072,
        4096,
        32,
        32,
        8,
        128,
        14'336,
        false,
        {5e5, RotaryOptions::Scaling::kLlama3, 8, 8192}}}};
  std::list<ModelEntry> entries;
  for (const auto& [name, options] : all) {
    entries.push_back({.name = name,
                       .build = [options](const ModelCard&) { return std::make_unique<Llama>(options); },
                       .image_size = 0,
                       .benchmark = {0, 4},
                       .wants_adamw = true,
                       .vocabulary = options.vocabulary,
                       .context = options.context,
                       .parameters = llama_size(options)});
  }
  return entries;
}

}  // namespace mezzo
