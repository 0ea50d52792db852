#include "mezzo/framework/runtime/device/launch.cuh"
#include "mezzo/framework/runtime/device/overflow_flag.h"

namespace mezzo {
namespace {

__global__ void lower_flag_kernel(uint64_t* cell) {
  await_inputs();
  *cell = 0;
}

}  // namespace

void lower_overflow_flag(Cuda, uint64_t* cell) { launch(lower_flag_kernel, {1, 1}, cell); }

}  // namespace mezzo
