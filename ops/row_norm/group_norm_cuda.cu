#include "mezzo/framework/runtime/device/launch.cuh"
#include "mezzo/ops/row_norm/group_kernels.h"

namespace mezzo {
namespace {

struct WholeBlock {
  __device__ static double sum(double own) { return block_reduce(own); }

  int rank;
  int size;
};

template <class Work>
__global__ void groups_kernel(const __grid_constant__ Work work) {
  await_inputs();
  work(WholeBlock{static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x)}, blockIdx.x);
}

template <class Work>
void launch_groups(const Work& work) {
  const int64_t threads = std::min<int64_t>(round_up(work.sums.parts * work.sums.run, kWarpSize), kBlockThreads);
  launch(groups_kernel<Work>, {static_cast<unsigned>(work.sums.groups), static_cast<unsigned>(threads)}, work);
}

}  // namespace

void for_each_group(Cuda, const GroupMoments& work) { launch_groups(work); }
void for_each_group(Cuda, const GroupGradientMeans& work) { launch_groups(work); }

}  // namespace mezzo
