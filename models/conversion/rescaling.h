#pragma once

#include "mezzo/models/conversion/plan.h"

namespace mezzo {

// Sets the plan's exponents, so that values that are too large or too small for 16 bits come into range.
void rescale(PrecisionPlan& plan);

}  // namespace mezzo
