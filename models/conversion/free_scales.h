#pragma once

#include "mezzo/models/conversion/inference_graph.h"

namespace mezzo {

// Exponents for some values. With each stored times 2 to its power, or to any multiple of them all, the model computes
// exactly what it did: only its constants and its norms' epsilons have to change.
using FreeScale = std::vector<std::pair<int, int>>;

// Every such scaling is a sum of these. Each moves as few activations as it can, and lets weights make up for it.
std::vector<FreeScale> free_scales_of(const InferenceGraph& net);

}  // namespace mezzo
