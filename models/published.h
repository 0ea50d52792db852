#pragma once

#include "mezzo/framework/export/onnx_file.h"
#include "mezzo/models/pretrained.h"
#include "mezzo/models/weight_files.h"

namespace mezzo {

// Weights as timm, transformers and PyTorch's users save them.

// Throws InvalidInput if config.json names a network that Mezzo lacks. It reads no weights.
void require_known_architecture(WeightFiles& files);

// Renames the tensors, and makes the card from them and from the configs.
void read_published(PretrainedWeights& pretrained, WeightFiles& files,
                    const std::function<void(const std::string&)>& notice);

// For an ONNX file: how its images are prepared, from timm's `pretrained_cfg` as JSON, or else from the configs beside
// it.
void read_preprocessing(PretrainedWeights& pretrained, WeightFiles& files, const std::string& of_timm,
                        const std::function<void(const std::string&)>& notice);

// Completes the card of an ONNX file, whose format has the sizes that its graph fixes, from its metadata or from those.
void read_onnx_card(PretrainedWeights& pretrained, const OnnxProperties& properties,
                    const std::function<void(const std::string&)>& notice);

// Without what DataParallel, Lightning, torch.compile and transformers' TimmWrapper put before all names.
void strip_wrappers(Checkpoint& weights);
// From transformers' names of a ResNet, a ViT or DINOv2 to timm's. False if they are none of those.
bool rename_from_transformers(Checkpoint& weights);

}  // namespace mezzo
