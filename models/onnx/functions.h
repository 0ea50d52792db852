#pragma once

#include "mezzo/framework/export/onnx_file.h"

namespace mezzo {

inline constexpr int kDeepestNesting = 24;
inline constexpr int64_t kMostNodes = 500'000;

// Puts each function's nodes in the place of its calls. Throws InvalidInput beyond those limits.
void inline_functions(onnx::Model& model);

}  // namespace mezzo
