#pragma once

#include "mezzo/framework/export/onnx_file.h"

namespace mezzo {

// Brings an older model to opset 22, the first in which convolutions and pools may be BF16. Functions must have been
// inlined.
void raise_opset_for_bf16(onnx::Model& model);

}  // namespace mezzo
