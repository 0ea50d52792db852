#pragma once

#include "mezzo/framework/data/dataset.h"

namespace mezzo {

// Two classes that differ in which way their images face, such as left and right arrows, or b and d. Training on mirror
// images would blur that. Nothing if there are none. It looks at up to 128 images of a class, and takes no seed.
std::optional<std::pair<int32_t, int32_t>> classes_told_by_facing(const ImageSet& images);

}  // namespace mezzo
