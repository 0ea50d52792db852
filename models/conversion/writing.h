#pragma once

#include "mezzo/models/conversion/plan.h"

namespace mezzo {

// The graph with the plan's types and scales, and casts between the types. Its inputs and outputs are as they were.
onnx::Model mixed_precision_model(const PrecisionPlan& plan);

}  // namespace mezzo
