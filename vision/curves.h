#pragma once

#include <filesystem>
#include <string>

namespace mezzo {

// The loss and the accuracy by epoch, as SVG, from a run's metrics.jsonl. Empty if there is no such file, or no epoch
// in it.
std::string learning_curves(const std::filesystem::path& metrics);

}  // namespace mezzo
