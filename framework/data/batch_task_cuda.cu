#include "mezzo/framework/data/batch_task.h"
#include "mezzo/framework/runtime/device/launch.cuh"

namespace mezzo {
namespace {

constexpr int kImageThreads = 512;

// A block for each image. Its counts are whole numbers, so the order of the atomics does not show.
__global__ void __launch_bounds__(kImageThreads) rand_augment_kernel(BatchTask task) {
  constexpr int kLevels = RandAugmentOp::kLevels;
  __shared__ int counts[3 * kLevels];
  __shared__ uint8_t levels[3 * kLevels];
  await_inputs();
  const Draw draw = task.draw(blockIdx.x);
  const int pixels = task.height * task.width;
  const int entries = task.channels * kLevels;
  for (int number = 0; draw.image >= 0 && number < RandAugmentOp::kPerImage; ++number) {
    const RandAugmentPass pass = task.rand_augment_pass(draw, blockIdx.x, number);
    for (int i = threadIdx.x; i < entries; i += kImageThreads) counts[i] = 0;
    __syncthreads();
    for (int pixel = threadIdx.x; pass.edit.counts_levels() && pixel < pixels; pixel += kImageThreads) {
      for (int c = 0; c < task.channels; ++c) atomicAdd(&counts[c * kLevels + pass.from[pixel * task.channels + c]], 1);
    }
    __syncthreads();
    for (int i = threadIdx.x; pass.edit.maps_levels() && i < entries; i += kImageThreads)
      levels[i] = pass.edit.new_level(counts, task.channels, i / kLevels, i % kLevels);
    __syncthreads();
    for (int pixel = threadIdx.x; pixel < pixels; pixel += kImageThreads) pass.write_pixel(pixel, levels);
    __syncthreads();
  }
}

// A block for each image, and a warp for each row.
__global__ void __launch_bounds__(kImageThreads) batch_kernel(BatchTask task) {
  await_inputs();
  const BatchTask::Sources sources = task.sources_of(blockIdx.x);
  if (threadIdx.x == 0 && task.out_labels != nullptr) task.out_labels[blockIdx.x] = task.label_of(sources.own);
  for (int64_t index = threadIdx.x; index < task.classes; index += kImageThreads) task.write_target(sources, index);
  for (int row = threadIdx.x / kWarpSize; row < task.height; row += kImageThreads / kWarpSize) {
    for (int column = threadIdx.x % kWarpSize; column < task.width; column += kWarpSize)
      task.write_pixel(sources, row, column);
  }
}

__global__ void advance_kernel(int64_t* cursor) {
  await_inputs();
  ++*cursor;
}

}  // namespace

void make_batch(Cuda, const BatchTask& task) {
  const Grid grid{static_cast<unsigned>(task.sampling.batch_size), kImageThreads};
  if (task.with_op != nullptr) launch(rand_augment_kernel, grid, task);
  launch(batch_kernel, grid, task);
  launch(advance_kernel, {1, 1}, task.cursor);
}

}  // namespace mezzo
