#pragma once

#include "mezzo/framework/io/checkpoint.h"
#include "mezzo/models/lora/adaptable_layer.h"

namespace mezzo {

// Freezes the model, and gives its linear layers the trainable factors `lora_A` and `lora_B` (Hu et al., 2021). Call it
// once the weights are loaded, and before to(). Returns the layers' names. Throws InvalidInput, and changes nothing, if
// a target names no linear layer.
std::vector<std::string> add_lora(Module& model, const LoraOptions& options = {});

// The weights of the same model without adapters, which computes what this one does. This one stays as it is.
Checkpoint merged_weights(const Module& model);

// Not part of the API: the layer's name within the model, followed by that of its part.
std::string name_within(const Module& model, const Module& layer, std::string_view part = "");

}  // namespace mezzo
