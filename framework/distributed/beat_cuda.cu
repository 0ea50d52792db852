#include "mezzo/framework/distributed/averager.h"
#include "mezzo/framework/runtime/device/launch.cuh"

namespace mezzo {
namespace {

__global__ void beat_kernel(volatile int64_t* beats) { *beats = *beats + 1; }

}  // namespace

// Not through launch(): it must not start before the kernel ahead of it has ended.
void count_beat(Cuda, int64_t* beats) {
  beat_kernel<<<1, 1, 0, cuda_context().stream>>>(beats);
  check_cuda(cudaGetLastError(), "launching a kernel");
}

}  // namespace mezzo
