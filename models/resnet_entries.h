#pragma once

#include <list>
#include "mezzo/models/registry.h"

namespace mezzo {

std::list<ModelEntry> resnet_entries();

}  // namespace mezzo
