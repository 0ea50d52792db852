#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Sets the first half of `filters` to the principal components of the images' patches, each scaled to a variance of
// nearly 1, and the second half to their negatives. Filters for which a patch has no component left stay as they are.
void start_as_whitening(const Tensor& filters, const Tensor& images, double epsilon = 5e-3);

}  // namespace mezzo
