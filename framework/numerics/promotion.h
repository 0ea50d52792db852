#pragma once

#include "mezzo/framework/numerics/blame.h"

namespace mezzo {

// These widen sites of the model, and return them. Each loss is a micro-batch of one step, which counts from 1.

// The fewest that make the step finite at that scale. None, if widening is no cure, or if the cured loss is above
// `loss_limit`: then it is the weights that are wrong.
std::vector<Promotion> promote_overflowing(Module& model, const std::vector<BatchLoss>& losses, float loss_scale,
                                           double loss_limit, int64_t step);

// Those whose gradients FP16 would flush even at the largest scale, from `loss_scale` to `cap`, that the others bear.
std::vector<Promotion> promote_underflowing(Module& model, const BatchLoss& loss, float loss_scale, float cap,
                                            int64_t step);

// Gives every rank the promotions of all, and returns those.
std::vector<Promotion> share_promotions(const Group& group, Module& model, const std::vector<Promotion>& own);

}  // namespace mezzo
