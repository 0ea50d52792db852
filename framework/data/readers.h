#pragma once

#include <optional>

#include "mezzo/framework/data/dataset.h"

namespace mezzo {

// These two give nothing if the folder has no such files.
std::optional<Dataset> read_idx(const std::filesystem::path& folder);
std::optional<Dataset> read_cifar(const std::filesystem::path& folder);

// The files and labels of an image folder, with no format yet.
Dataset list_image_folder(const std::filesystem::path& folder, bool validation_only, const DatasetOptions& options);

// Likewise, of a table. A list has no header, and its labels follow its files, whatever else it holds.
Dataset read_label_table(const std::filesystem::path& table, const DatasetOptions& options, bool is_list = false);
bool is_named_as_table(const std::filesystem::path& path);

// Checks the files of a listing, and chooses its format.
void inspect_files(Dataset& data, const DatasetOptions& options);
// Reads sets of small files into memory, if they are few enough.
void hold_small_files(Dataset& data);

// Throws InvalidInput, naming `source`, if that many images would take over half the machine's memory.
void require_room(int64_t count, const ImageFormat& format, std::string_view source);

}  // namespace mezzo
