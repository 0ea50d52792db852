#pragma once

#include "mezzo/ops/softmax/kernels.h"

namespace mezzo {

// What masked_softmax() and attention share. Call them inside an OpInterior.

// Throws InvalidInput, in the name of `op`, unless the mask suits those scores.
void check_mask(std::string_view op, const Tensor& mask, const Shape& scores, Device device);

// `mask` has its last axis in full. The bias's is padded to `multiple`.
SplitMask split_of(const Tensor& mask, MaskRule rule, DType dtype, int64_t multiple = 1);

// FP32. An undefined bias hides nothing.
Tensor probabilities_of(const Tensor& scores, const SplitMask& mask);
Tensor gradient_of_scores(const Tensor& probabilities, const Tensor& dy, DType dtype);

// attention() takes a very low mask for -inf. With this one, a row that has nothing higher still gets weights, as it
// does where the mask is added by hand.
Tensor as_bias(const Tensor& mask);

}  // namespace mezzo
