#include "mezzo/models/lora/lora.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "mezzo/framework/io/base_weights.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

bool is_named(const std::string& name, const std::string& target) { return ("." + name).ends_with("." + target); }

}  // namespace

std::string name_within(const Module& model, const Module& layer, std::string_view part) {
  std::string name = layer.path().substr(model.path().size());
  if (name.starts_with('.')) name.erase(0, 1);
  return fmt::format("{}{}{}", name, name.empty() || part.empty() ? "" : ".", part);
}

std::vector<std::string> add_lora(Module& model, const LoraOptions& options) {
  constexpr int64_t kMostRank = 1 << 14;
  require(options.rank >= 1 && options.rank <= kMostRank, "LoRA: the rank must be 1 to {}, not {}", kMostRank,
          options.rank);
  require(options.alpha > 0 && std::isfinite(options.alpha), "LoRA: alpha must be above 0, not {}", options.alpha);
  require(options.dropout >= 0 && options.dropout < 1, "LoRA: dropout must be at least 0 and below 1, not {}",
          options.dropout);
  require(!model.has_moved(), "LoRA: add the adapters before to()");
  require(adapted_layers(model).empty(), "LoRA: the model has adapters already");
  std::set<std::string> tied;
  for (const auto& [other, listed] : model.tied_names()) tied.insert({other, listed});

  std::vector<AdaptableLayer*> layers;
  std::vector<std::string> names;
  std::set<std::string> endings;
  model.visit([&](Module& module) {
    auto* layer = dynamic_cast<AdaptableLayer*>(&module);
    if (layer == nullptr || !layer->matrix().defined()) return;
    const std::string name = name_within(model, module);
    const bool is_tied = tied.contains(name_within(model, module, "weight"));
    const bool is_target =
        std::ranges::any_of(options.targets, [&](const auto& target) { return is_named(name, target); });
    require(!is_tied || !is_target, "LoRA: the weight of {} is tied, so its adapter could not be merged", name);
    endings.insert(name.substr(name.rfind('.') + 1));
    if (options.targets.empty() ? is_tied || is_named(name, "lm_head") : !is_target) return;
    layers.push_back(layer);
    names.push_back(name);
  });
  for (const std::string& target : options.targets)
    require(std::ranges::any_of(names, [&](const std::string& name) { return is_named(name, target); }),
            "LoRA: the model has no linear layer {:?}; their names end in {}", target, endings);
  require(!layers.empty(), "LoRA: the model has no linear layer to adapt");

  model.freeze();
  mark_as_base(model);
  for (AdaptableLayer* layer : layers) layer->add_adapter(options);
  return names;
}

Checkpoint merged_weights(const Module& model) {
  Checkpoint weights(model);
  for (const AdaptableLayer* layer : adapted_layers(model)) {
    weights.set(name_within(model, *layer, "weight"), layer->merged_matrix());
    for (const char* factor : {"lora_A.weight", "lora_B.weight"})
      weights.tensors.erase(name_within(model, *layer, factor));
  }
  return weights;
}

}  // namespace mezzo
