// transformers' folders: config.json, and the weights under its names.

#include <algorithm>

#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/models/config_keys.h"
#include "mezzo/models/entries.h"
#include "mezzo/models/llama.h"
#include "mezzo/models/lora/lora.h"

namespace mezzo {
namespace {

using Scaling = RotaryOptions::Scaling;

constexpr std::array kModelTypes = {"llama", "qwen2", "qwen3"};
constexpr std::array kCausalLmClasses = {"LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"};
constexpr std::array kRopeTypes = {"default", "linear", "llama3", "yarn"};

template <class Enum>
Enum choice_of(ConfigKeys& config, const std::string& key, const std::string& otherwise, const auto& names) {
  const std::string name = config.get(key, otherwise);
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) config.refuse(key, name);
  return static_cast<Enum>(found - names.begin());
}

std::pair<const char*, const char*> names_of_turns(Scaling scaling) {
  return scaling == Scaling::kYarn ? std::pair("beta_slow", "beta_fast")
                                   : std::pair("low_freq_factor", "high_freq_factor");
}

RotaryOptions read_rotary(ConfigKeys& config, int64_t context) {
  ConfigKeys keys = config.inner("rope_scaling");
  if (keys.empty()) keys = config.inner("rope_parameters");
  keys.expect("partial_rotary_factor", 1);
  RotaryOptions rotary{keys.get("rope_theta", config.get("rope_theta", 1e4)),
                       choice_of<Scaling>(keys, "rope_type", keys.get<std::string>("type", "default"), kRopeTypes)};
  if (rotary.scaling != Scaling::kNone) rotary.factor = keys.get("factor", 0.0);
  if (rotary.scaling >= Scaling::kLlama3) {
    const auto [few, many] = names_of_turns(rotary.scaling);
    rotary.original_context = keys.get("original_max_position_embeddings", context);
    rotary.few_turns = keys.get(few, 1.0);
    rotary.many_turns = keys.get(many, rotary.scaling == Scaling::kYarn ? 32.0 : 4.0);
    if (!(rotary.few_turns > 0 && rotary.many_turns > rotary.few_turns)) keys.refuse(many, rotary.many_turns);
  }
  if (!(rotary.factor >= 1)) keys.refuse("factor", rotary.factor);
  if (!(rotary.theta > 1)) config.refuse("rope_theta", rotary.theta);
  if (rotary.scaling == Scaling::kYarn) {
    keys.expect("truncate", true);
    rotary.attention_factor = keys.get("attention_factor", 1 + 0.1 * std::log(rotary.factor));
  }
  keys.refuse_the_rest();
  return rotary;
}

nlohmann::json rope_scaling_of(const RotaryOptions& rotary) {
  if (rotary.scaling == Scaling::kNone) return {};
  nlohmann::json keys = {{"rope_type", kRopeTypes.at(static_cast<size_t>(rotary.scaling))}, {"factor", rotary.factor}};
  const auto [few, many] = names_of_turns(rotary.scaling);
  if (rotary.scaling >= Scaling::kLlama3)
    keys.update({{"original_max_position_embeddings", rotary.original_context},
                 {few, rotary.few_turns},
                 {many, rotary.many_turns}});
  if (rotary.scaling == Scaling::kYarn) keys["attention_factor"] = rotary.attention_factor;
  return keys;
}

constexpr std::pair<const char*, int64_t LlamaOptions::*> kSizeKeys[] = {
    {"vocab_size", &LlamaOptions::vocabulary},     {"max_position_embeddings", &LlamaOptions::context},
    {"hidden_size", &LlamaOptions::width},         {"num_hidden_layers", &LlamaOptions::depth},
    {"num_attention_heads", &LlamaOptions::heads}, {"num_key_value_heads", &LlamaOptions::key_value_heads},
    {"head_dim", &LlamaOptions::head_width},       {"intermediate_size", &LlamaOptions::mlp_width}};

LlamaOptions read_llama_config(ConfigKeys config) {
  constexpr int64_t kLargestSize = 1 << 24;
  LlamaOptions options{choice_of<LlamaOptions::Family>(config, "model_type", "", kModelTypes)};
  const bool is_llama = options.family == LlamaOptions::Family::kLlama;
  for (const auto& [key, size] : kSizeKeys) {
    const int64_t usual = size == &LlamaOptions::context                   ? is_llama ? 2048 : 32'768
                          : size == &LlamaOptions::key_value_heads         ? options.heads
                          : size != &LlamaOptions::head_width              ? 0
                          : options.family == LlamaOptions::Family::kQwen3 ? 128
                                                                           : options.width / options.heads;
    options.*size = config.get(key, usual);
    if (options.*size < 1 || options.*size > kLargestSize) config.refuse(key, options.*size);
  }
  options.ties_head = config.get("tie_word_embeddings", false);
  options.rotary = read_rotary(config, options.context);
  if (options.rotary.scaling == Scaling::kYarn)
    options.context =
        std::max(options.context,
                 static_cast<int64_t>(static_cast<double>(options.rotary.original_context) * options.rotary.factor));
  options.epsilon = config.get("rms_norm_eps", 1e-6F);
  options.attention_bias = config.get("attention_bias", false) && options.family != LlamaOptions::Family::kQwen2;
  options.mlp_bias = is_llama && config.get("mlp_bias", false);
  options.padding_token = config.get("pad_token_id", -1);
  options.start_token = config.get("bos_token_id", -1);
  const nlohmann::json stops = config.get("eos_token_id", nlohmann::json::array());
  for (const nlohmann::json& token : stops) {
    if (!token.is_number_integer()) config.refuse("eos_token_id", stops);
    options.stop_tokens.push_back(token);
  }
  config.expect("architectures", nlohmann::json::array({kCausalLmClasses.at(static_cast<size_t>(options.family))}));
  config.expect("hidden_act", "silu");
  config.expect("attention_dropout", 0);
  config.expect("partial_rotary_factor", 1);
  config.expect("layer_types", std::vector<std::string>(options.depth, "full_attention"));
  // The two sizes count only with use_sliding_window.
  config.ignore({"sliding_window", "max_window_layers", "pretraining_tp", "initializer_range", "use_cache", "dtype",
                 "torch_dtype", "transformers_version", "transformers.js_config", "is_llama_config", "unsloth_version",
                 "unsloth_fixed"});
  config.refuse_the_rest();
  return options;
}

// Before the model is built, since a config can ask for any amount of memory.
void check_sizes(const LlamaOptions& options, const Checkpoint& weights) {
  const std::string last = fmt::format("model.layers.{}.", options.depth - 1);
  const std::pair<std::string, Shape> shapes[] = {
      {"model.embed_tokens.weight", {options.vocabulary, options.width}},
      {last + "self_attn.q_proj.weight", {options.heads * options.head_width, options.width}},
      {last + "mlp.up_proj.weight", {options.mlp_width, options.width}}};
  for (const auto& [name, shape] : shapes)
    require(stored_shape(weights, name) == shape, "{}: by its config.json, it must have {} of shape {}", weights.source,
            name, shape);
}

}  // namespace

Llama Llama::load(const std::string& source, const std::function<void(const std::string&)>& on_notice) {
  WeightFiles files(source, on_notice);
  const LlamaOptions options = read_llama_config({files, "config.json"});
  Checkpoint weights = files.weights();
  std::erase_if(weights.tensors, [](const auto& entry) { return entry.first.ends_with("rotary_emb.inv_freq"); });
  check_sizes(options, weights);
  const Scoped blank(thread_context().draws_zeros, true);
  Llama model(options);
  weights.restore(model);
  return model;
}

void Llama::save(const std::filesystem::path& folder) const {
  const auto family = static_cast<size_t>(options_.family);
  const auto token = [](int32_t id) { return id >= 0 ? nlohmann::json(id) : nlohmann::json(); };
  nlohmann::json config = {
      {"model_type", kModelTypes.at(family)},
      {"architectures", nlohmann::json::array({kCausalLmClasses.at(family)})},
      {"tie_word_embeddings", options_.ties_head},
      {"rope_theta", options_.rotary.theta},
      {"rope_scaling", rope_scaling_of(options_.rotary)},
      {"rms_norm_eps", std::stod(fmt::to_string(options_.epsilon))},
      {"attention_bias", options_.attention_bias},
      {"mlp_bias", options_.mlp_bias},
      {"pad_token_id", token(options_.padding_token)},
      {"bos_token_id", token(options_.start_token)},
      {"eos_token_id", options_.stop_tokens.empty() ? nlohmann::json() : nlohmann::json(options_.stop_tokens)},
      {"torch_dtype", "float32"}};
  for (const auto& [key, size] : kSizeKeys) config[key] = options_.*size;
  make_folder(folder);
  merged_weights(*this).save(folder / "model.safetensors");
  write_file(folder / "config.json", {config.dump(2), "\n"});
}

}  // namespace mezzo
