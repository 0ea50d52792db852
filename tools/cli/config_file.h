#pragma once

#include <filesystem>

#include "mezzo/tools/cli/run_config.pb.h"

namespace mezzo {

// Throws InvalidInput with the file, line and cause.
config::Run read_config(const std::filesystem::path& path);

// Writes OUT/config.textproto with every field spelled out, so that it means the same whatever later defaults are.
// Refuses to replace another run's.
void save_config(config::Run run);

}  // namespace mezzo
