#pragma once

#include <list>
#include "mezzo/models/registry.h"

namespace mezzo {

std::list<ModelEntry> resnet_entries();
std::list<ModelEntry> vit_entries();
std::list<ModelEntry> convnext_entries();
std::list<ModelEntry> efficientnet_entries();
std::list<ModelEntry> mobilenet_entries();
std::list<ModelEntry> cifarnet_entries();
std::list<ModelEntry> gpt2_entries();
std::list<ModelEntry> llama_entries();

// What the families share.

// In the file's layout; empty if there is no such tensor.
Shape stored_shape(const Checkpoint& weights, const std::string& name);
// How many of PREFIX0SUFFIX, PREFIX1SUFFIX and so on there are.
int64_t count_blocks(const Checkpoint& weights, const std::string& prefix, const std::string& suffix);
// With ImageNet's size and statistics, the stem's channels and the head's classes.
ModelCard imagenet_card(const ModelEntry& entry, const Checkpoint& weights,
                        const Resizing& resizing = {.interpolation = Interpolation::kBicubic});
// `more` is further arguments, each behind a comma.
Counterpart timm_counterpart(const std::string& architecture, const ModelCard& card, const std::string& more = "");

inline float drop_path_of(const ModelCard& card) { return static_cast<float>(card.option("drop_path", 0)); }

}  // namespace mezzo
