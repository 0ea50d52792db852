#pragma once

#include "mezzo/framework/data/dataset.h"

namespace mezzo {

// What a set's training and validation parts have in common.

// Opening each file of a larger set at every start would take minutes.
inline constexpr int64_t kMaxFilesKnownByContent = 200'000;

// A file goes by its size and up to 64 KiB from all over it, or else by its size and name.
std::vector<uint64_t> fingerprints_of(const ImageSet& images, bool by_content);

void report_untrained_classes(const Dataset& data, const DatasetOptions& options);
void report_shared_images(const Dataset& data, const DatasetOptions& options);

}  // namespace mezzo
