#include "mezzo/ops/index/kernels.h"

#include "mezzo/framework/tensor/pass.cuh"

namespace mezzo {

MEZZO_GPU_PASS(PickPass);
MEZZO_GPU_PASS(RowIdsPass);
MEZZO_GPU_PASS(ScatterPass);
MEZZO_GPU_PASS(MergePass);

}  // namespace mezzo
