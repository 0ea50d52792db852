#include <algorithm>

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"

namespace mezzo {
namespace {

void add_up_rows(const RowSum& sum) {
  const Elements in(sum.x);
  const Elements result(sum.out);
  const int64_t width = sum.width();
  const int64_t pitch = sum.terms * width;
  const int64_t chunks = ceil_div(width, Elements::kChunk);
  parallel_for(sum.groups * chunks, 1, [&](int64_t task, int64_t) {
    const int64_t group = task / chunks;
    const int64_t begin = task % chunks * Elements::kChunk;
    const int64_t columns = std::min(Elements::kChunk, width - begin);
    const int64_t start = sum.rows() * pitch * group;
    const int64_t end = start + sum.rows() * pitch;
    const int64_t rows_at_once = columns == pitch ? Elements::kChunk / pitch : 1;
    std::vector<double> totals(columns);
    for (int64_t offset = start + sum.term * width + begin; offset < end; offset += rows_at_once * pitch) {
      const std::vector<float> rows = in.read(offset, std::min(rows_at_once * columns, end - offset));
      for (int64_t row = 0; row < std::ssize(rows); row += columns) {
        for (int64_t i = 0; i < columns; ++i) totals[i] += rows[row + i];
      }
    }
    std::vector<float> sums(columns);
    std::ranges::transform(totals, sums.begin(), [&](double total) { return static_cast<float>(total * sum.factor); });
    result.write(group * width + begin, sums);
  });
}

}  // namespace

void sum_rows(Cpu, const std::vector<RowSum>& sums) { std::ranges::for_each(sums, add_up_rows); }

}  // namespace mezzo
