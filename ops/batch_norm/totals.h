#pragma once

#include "mezzo/ops/batch_norm/channel_rule.h"

namespace mezzo {

// On the GPU: adds up the parts, and hands each channel's totals to the rule.
void total_gradient_sums(const Tensor& partial_sums, const ChannelGradients& rule);

}  // namespace mezzo
