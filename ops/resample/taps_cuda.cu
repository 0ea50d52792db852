#include "mezzo/ops/resample/taps.h"

#include "mezzo/framework/tensor/pass.cuh"

namespace mezzo {

MEZZO_GPU_PASS(ResamplePass);

}  // namespace mezzo
