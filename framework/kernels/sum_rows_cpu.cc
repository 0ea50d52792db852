#include <algorithm>

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"

namespace mezzo {

void sum_rows(Cpu, const Tensor& x, const Tensor& out, float factor, int64_t groups) {
  const Elements in(x);
  const Elements result(out);
  const int64_t width = out.numel() / groups;
  const int64_t chunks = ceil_div(width, Elements::kChunk);
  parallel_for(groups * chunks, 1, [&](int64_t task, int64_t) {
    const int64_t group = task / chunks;
    const int64_t begin = task % chunks * Elements::kChunk;
    const int64_t columns = std::min(Elements::kChunk, width - begin);
    const int64_t start = x.numel() / groups * group;
    const int64_t count = start + x.numel() / groups;
    const int64_t rows_at_once = columns == width ? Elements::kChunk / width : 1;
    std::vector<double> totals(columns);
    for (int64_t offset = start + begin; offset < count; offset += rows_at_once * width) {
      const std::vector<float> rows = in.read(offset, std::min(rows_at_once * columns, count - offset));
      for (int64_t row = 0; row < std::ssize(rows); row += columns) {
        for (int64_t i = 0; i < columns; ++i) totals[i] += rows[row + i];
      }
    }
    std::vector<float> sums(columns);
    std::ranges::transform(totals, sums.begin(), [&](double total) { return static_cast<float>(total * factor); });
    result.write(group * width + begin, sums);
  });
}

}  // namespace mezzo
