#include "mezzo/framework/data/sampling.h"
#include "mezzo/framework/runtime/thread_pool.h"

namespace mezzo {

void make_batch(Cpu, const BatchRecipe& recipe) {
  parallel_for(recipe.sampling.batch_size, 1, [&](int64_t slot, int64_t) {
    const Draw draw = recipe.draw(slot);
    for (int64_t row = 0; row < recipe.height; ++row) {
      for (int64_t column = 0; column < recipe.width; ++column) recipe.write_pixel(draw, slot, row, column);
    }
  });
  ++*recipe.cursor;
}

}  // namespace mezzo
