#include "mezzo/framework/data/sampling.h"
#include "mezzo/framework/runtime/launch.cuh"

namespace mezzo {
namespace {

// A block for each image.
__global__ void batch_kernel(BatchRecipe recipe) {
  await_inputs();
  const Draw draw = recipe.draw(blockIdx.x);
  for (int64_t row = threadIdx.y; row < recipe.height; row += blockDim.y) {
    for (int64_t column = threadIdx.x; column < recipe.width; column += blockDim.x)
      recipe.write_pixel(draw, blockIdx.x, row, column);
  }
}

__global__ void advance_kernel(int64_t* cursor) {
  await_inputs();
  ++*cursor;
}

}  // namespace

void make_batch(Cuda, const BatchRecipe& recipe) {
  launch(batch_kernel, {static_cast<unsigned>(recipe.sampling.batch_size), dim3(kWarpSize, 16)}, recipe);
  launch(advance_kernel, {1, 1}, recipe.cursor);
}

}  // namespace mezzo
