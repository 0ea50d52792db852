#include <algorithm>

#include "mezzo/framework/runtime/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/framework/tensor/kernels.h"
#include "mezzo/ops/reduce/kernels.h"

namespace mezzo {

void sum_rows(Cpu, const Tensor& x, const Tensor& out, float factor) {
  const Elements in(x);
  const Elements result(out);
  const int64_t width = out.numel();
  const int64_t count = x.numel();
  parallel_for(width, Elements::kChunk, [&](int64_t begin, int64_t end) {
    const int64_t columns = end - begin;
    const int64_t rows_at_once = columns == width ? Elements::kChunk / width : 1;
    std::vector<double> totals(columns);
    for (int64_t offset = begin; offset < count; offset += rows_at_once * width) {
      const std::vector<float> rows = in.read(offset, std::min(rows_at_once * columns, count - offset));
      for (int64_t row = 0; row < std::ssize(rows); row += columns) {
        for (int64_t i = 0; i < columns; ++i) totals[i] += rows[row + i];
      }
    }
    std::vector<float> sums(columns);
    std::ranges::transform(totals, sums.begin(), [&](double total) { return static_cast<float>(total * factor); });
    result.write(begin, sums);
  });
}

void spread(Cpu cpu, const Tensor& scalar, const Tensor& out, float factor) {
  fill(cpu, out, Elements(scalar).read(0, 1)[0] * factor);
}

}  // namespace mezzo
