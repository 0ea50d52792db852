#pragma once

#include "mezzo/framework/runtime/device/launch.cuh"
#include "mezzo/framework/tensor/pass.h"

namespace mezzo {

template <class Pass>
__global__ void pass_kernel(const __grid_constant__ Pass pass) {
  await_inputs();
  for_each_index(pass.size, [&](int64_t i) { pass.at(i); });
}

template <class Pass>
void run_pass(Cuda, const Pass& pass) {
  launch(pass_kernel<Pass>, pass.size == 1 ? Grid{1, 1} : grid_for(pass.size), pass);
}

#define MEZZO_GPU_PASS(...) template void run_pass(Cuda, const __VA_ARGS__&)

}  // namespace mezzo
