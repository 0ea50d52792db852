#pragma once

#include <filesystem>
#include <string_view>

namespace mezzo {

// Replaces the file whole or not at all. A path that cannot be opened is InvalidInput; a full disk, MachineError.
void write_text(const std::filesystem::path& path, std::string_view text);

}  // namespace mezzo
