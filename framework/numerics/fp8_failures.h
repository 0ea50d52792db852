#pragma once

#include "mezzo/framework/numerics/blame.h"
#include "mezzo/framework/numerics/trial.h"

namespace mezzo {

// These are for the last step that was skipped for an FP8 scale. They read what it left, and run no batch.

// The first tensor that did not fit.
std::optional<Blame> blame_fp8_scale(const StepModels& models);

// Takes the sites that failed there, and keep doing so, back to FP16.
std::vector<Promotion> promote_unsteady(const StepModels& models, int64_t step);

}  // namespace mezzo
