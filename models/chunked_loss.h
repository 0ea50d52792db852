#pragma once

#include "mezzo/ops/softmax/softmax.h"

namespace mezzo {

// cross_entropy(linear(x, weight), labels) for integer labels, with the logits of only so many rows in memory at once.
// With 0 that is 2^27 logits, or 2^29 if the weight trains, whose gradient is added up once for each chunk.
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& labels,
                            const CrossEntropyOptions& options = {}, int64_t rows_at_once = 0);

}  // namespace mezzo
