#include "mezzo/ops/elementwise/integer.h"

#include "mezzo/framework/tensor/pass.cuh"

namespace mezzo {

MEZZO_GPU_PASS(IntegerPass);

}  // namespace mezzo
