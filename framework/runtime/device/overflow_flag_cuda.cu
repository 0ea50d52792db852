#include "mezzo/framework/runtime/device/launch.cuh"
#include "mezzo/framework/runtime/device/overflow_flag.h"

namespace mezzo {
namespace {

__global__ void lower_flag_kernel(uint64_t* cells) {
  await_inputs();
  cells[threadIdx.x] = 0;
}

}  // namespace

void lower_overflow_flags(Cuda, uint64_t* cells) { launch(lower_flag_kernel, {1, kOverflowCells}, cells); }

}  // namespace mezzo
