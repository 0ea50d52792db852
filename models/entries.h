#pragma once

#include <list>
#include "mezzo/models/registry.h"

namespace mezzo {

std::list<ModelEntry> resnet_entries();
std::list<ModelEntry> vit_entries();
std::list<ModelEntry> convnext_entries();
std::list<ModelEntry> gpt2_entries();

}  // namespace mezzo
