#pragma once

#include "mezzo/models/conversion/plan.h"

namespace mezzo {

// Shares of the tolerance. The rest is for other inputs, and for a runtime's own roundings.
inline constexpr double kAimOfCheapNodes = 0.5;
inline constexpr double kAimOfMatmuls = 0.75;

// Widens the fewest nodes that bring that batch's error within those.
void widen_for_accuracy(PrecisionPlan& plan, const OnnxValues& batch, double tolerance);

}  // namespace mezzo
