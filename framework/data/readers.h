#pragma once

#include <optional>

#include "mezzo/framework/data/dataset.h"

namespace mezzo {

// Nothing, if the folder has no IDX files.
std::optional<Dataset> read_idx(const std::filesystem::path& folder);

Dataset read_image_folder(const std::filesystem::path& folder, int64_t image_size);

// An empty set with room for that many images. Throws InvalidInput if they would take over half the machine's memory.
ImageSet allocate_images(int64_t count, int64_t height, int64_t width, int64_t channels);

}  // namespace mezzo
