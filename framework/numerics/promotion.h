#pragma once

#include "mezzo/framework/distributed/group.h"
#include "mezzo/framework/numerics/trial.h"

namespace mezzo {

// These widen sites of the models, and return them. Each loss is a micro-batch of one step, which counts from 1.

// The fewest that make the step finite at that scale. None, if widening is no cure, or if the cured loss is above
// `loss_limit`: then it is the weights that are wrong.
std::vector<Promotion> promote_overflowing(StepModels& models, const std::vector<BatchLoss>& losses, float loss_scale,
                                           double loss_limit, int64_t step);

// The fewest that close a large gap between the batch and FP32, at the largest loss scale up to `cap` that it bears.
// Nothing if the batch is not finite, so that it cannot tell.
std::optional<std::vector<Promotion>> promote_underflowing(StepModels& models, const BatchLoss& loss, float cap,
                                                           int64_t step);

// Gives every rank the promotions of all, and returns those.
std::vector<Promotion> share_promotions(const Group& group, const StepModels& models,
                                        const std::vector<Promotion>& own);

// The first of the fewest sites that would make forward finite if they were wider; null if none would.
const Site* find_flusher(StepModels& models, const BatchLoss& loss);

}  // namespace mezzo
