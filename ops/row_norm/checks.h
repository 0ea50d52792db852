#pragma once

#include "mezzo/framework/amp/precision.h"

namespace mezzo {

// Throws InvalidInput unless these suit a norm with a weight and a bias for each place along the last axis.
void check_norm(Op op, const Tensor& input, const Tensor& weight, const Tensor& bias, float epsilon);

}  // namespace mezzo
