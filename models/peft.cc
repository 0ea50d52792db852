#include "mezzo/models/peft.h"

#include <algorithm>

#include "mezzo/framework/io/base_weights.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/models/config_keys.h"
#include "mezzo/models/weight_files.h"

namespace mezzo {
namespace {

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";
constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kDownFactor = ".lora_A.weight";
constexpr std::string_view kUpFactor = ".lora_B.weight";

bool is_factor(const std::string& name) { return name.ends_with(kDownFactor) || name.ends_with(kUpFactor); }

LoraOptions lora_options_of(ConfigKeys& config) {
  config.expect("peft_type", "LORA");
  config.expect("bias", "none");
  LoraOptions options{config.get("r", int64_t{8}), config.get("lora_alpha", 8.0F), config.get("lora_dropout", 0.0F)};
  if (config.get("use_rslora", false)) options.alpha *= std::sqrt(static_cast<float>(options.rank));
  // The other ways change the base.
  const nlohmann::json start = config.get("init_lora_weights", nlohmann::json(true));
  if (!start.is_boolean() && start != "gaussian") config.refuse("init_lora_weights", start);
  // The weights tell which layers have what.
  config.ignore({"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save",
                 "fan_in_fan_out", "auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode",
                 "peft_version", "megatron_core", "qalora_group_size"});
  config.refuse_the_rest();
  return options;
}

}  // namespace

void save_lora(const Module& model, const std::filesystem::path& folder, const std::string& base_name) {
  const std::vector<const AdaptableLayer*> layers = adapted_layers(model);
  require(!layers.empty(), "save_lora: the model has no adapters; see add_lora()");
  std::set<std::string> targets;
  for (const AdaptableLayer* layer : layers) {
    const LoraOptions& own = layer->adapter_options();
    require(own.rank == layers[0]->adapter_options().rank && own.alpha == layers[0]->adapter_options().alpha,
            "save_lora: the adapters differ in their rank or alpha; save each part of the model by itself");
    targets.insert(name_within(model, *layer));
  }
  const std::map<std::string, uint64_t> base = unchanged_base(model);
  const auto layer_of = [](const std::string& name) { return name.substr(0, name.rfind('.')); };
  std::set<std::string> whole_layers;
  for (const NamedTensor& parameter : model.parameters()) {
    if (is_factor(parameter.name) || base.contains(parameter.name)) continue;
    const std::string layer = layer_of(parameter.name);
    require(
        layer != parameter.name &&
            std::ranges::none_of(targets, [&](const auto& target) { return (target + ".").starts_with(layer + "."); }),
        "save_lora: {} trains too, and PEFT has no place for it; save merged_weights() instead", parameter.name);
    whole_layers.insert(layer);
  }
  Checkpoint file(std::map<std::string, Checkpoint>{});
  for (const auto& tensors : {model.parameters(), model.buffers()}) {
    for (const auto& [name, tensor] : tensors) {
      if (is_factor(name) || whole_layers.contains(layer_of(name))) file.set(std::string(kPeftPrefix) + name, tensor);
    }
  }
  const LoraOptions& options = layers[0]->adapter_options();
  const nlohmann::json config = {
      {"peft_type", "LORA"},
      {"r", options.rank},
      {"lora_alpha", options.alpha},
      {"lora_dropout", options.dropout},
      {"bias", "none"},
      {"fan_in_fan_out", std::ranges::any_of(layers, &AdaptableLayer::is_transposed)},
      {"target_modules", targets},
      {"modules_to_save", whole_layers.empty() ? nlohmann::json() : nlohmann::json(whole_layers)},
      {"base_model_name_or_path", base_name.substr(base_name.starts_with(kHubPrefix) ? kHubPrefix.size() : 0)}};
  make_folder(folder);
  file.save(folder / kAdapterWeights);
  write_file(folder / kAdapterConfig, {config.dump(2), "\n"});
}

void load_lora(Module& model, const std::string& source) {
  WeightFiles files(source, {});
  ConfigKeys config(files, kAdapterConfig);
  LoraOptions options = lora_options_of(config);
  Checkpoint weights = files.file(kAdapterWeights);
  std::set<std::string> own;
  for (const auto& tensors : {model.parameters(), model.buffers()}) {
    for (const NamedTensor& tensor : tensors) own.insert(tensor.name);
  }
  std::vector<std::string> whole_layers;
  for (auto& [given, tensor] : std::exchange(weights.tensors, {})) {
    const std::string name = given.substr(given.starts_with(kPeftPrefix) ? kPeftPrefix.size() : 0);
    const std::string layer = name.substr(0, is_factor(name) ? name.size() - kDownFactor.size() : name.rfind('.'));
    require(own.contains(is_factor(name) ? layer + ".weight" : name) || name.ends_with("num_batches_tracked"),
            "{}: it has {}, which fits no layer of this model", source, name);
    if (name.ends_with(kDownFactor)) options.targets.push_back(layer);
    if (!is_factor(name)) whole_layers.push_back(layer);
    weights.tensors[name] = std::move(tensor);
  }
  require(!options.targets.empty(), "{}: it has no adapter", source);
  add_lora(model, options);
  const RestoreReport report = weights.restore_matching(model);
  for (const auto* names : {&report.mismatched, &report.left_over, &report.missing}) {
    for (const std::string& name : *names)
      require(names == &report.missing && !is_factor(name), "{}: its {} is missing, or does not fit this model", source,
              name);
  }
  for (const std::string& layer : whole_layers) model.layer(layer).unfreeze();
}

}  // namespace mezzo
