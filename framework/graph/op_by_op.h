#pragma once

#include "mezzo/framework/graph/program.h"

namespace mezzo {

// As evaluate(), with a precompiled kernel and a stored result for each node. This is the oracle for fused programs.
Tensor run_op_by_op(const Request& request);

}  // namespace mezzo
