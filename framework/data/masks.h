#pragma once

#include "mezzo/framework/data/folder_walk.h"

namespace mezzo {

// Sets for segmentation keep a mask for each picture, which is neither a class nor a sample of one.

// Throws InvalidInput for folders such as images/ and masks/.
void require_no_masks_as_class(const FilesByClass& classes, const std::filesystem::path& folder);

// Takes out cat/masks/1.png beside cat/images/1.png, and 1_mask.png beside 1.png, unless a run began with them.
void pass_over_masks(FilesByClass& classes, const DatasetOptions& options);

}  // namespace mezzo
