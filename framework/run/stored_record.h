#pragma once

#include "mezzo/framework/data/data_record.h"
#include "mezzo/framework/io/checkpoint.h"

namespace mezzo {

// A DataRecord in a file.

// For a run's checkpoints.
std::map<std::string, StoredTensor> tensors_of(const DataRecord& record);
// For weights that PyTorch is to load, which may hold no other tensor. It leaves the labels out, and is empty for more
// images than a header has room for.
std::map<std::string, std::string> metadata_of(const DataRecord& record);
inline constexpr size_t kMaxImagesInMetadata = 2'500'000;

// From either. Null if the file has none.
std::shared_ptr<const DataRecord> record_in(const Checkpoint& checkpoint);

}  // namespace mezzo
