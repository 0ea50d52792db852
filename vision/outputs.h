#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace mezzo {

enum class OutputKind : uint8_t { kOther, kWeights, kFeatures };

// Call it before the work. Throws InvalidInput for a file that has no folder, or that would replace one of `inputs`, a
// picture, a file of a run or a model's weights. Weights may replace an earlier export, and features earlier features.
void check_output(const std::filesystem::path& file, const std::vector<std::string>& inputs,
                  OutputKind kind = OutputKind::kOther);

}  // namespace mezzo
