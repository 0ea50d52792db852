#pragma once

#include "mezzo/models/pretrained.h"

namespace mezzo {

// Weights as timm, transformers and PyTorch's users save them.

// A file beside the weights, if there is one of that name.
using FileFinder = std::function<std::optional<std::filesystem::path>(const std::string& name)>;

// Renames the tensors, and makes the card from them and from the configs.
void read_published(PretrainedWeights& pretrained, const FileFinder& find,
                    const std::function<void(const std::string&)>& notice);

// Without what DataParallel, Lightning and torch.compile put before all names.
void strip_wrappers(Checkpoint& weights);
// From transformers' names of a ResNet, a ViT or DINOv2 to timm's. False if they are none of those.
bool rename_from_transformers(Checkpoint& weights);

}  // namespace mezzo
