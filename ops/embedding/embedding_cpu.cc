#include <cmath>

#include "mezzo/framework/tensor/elements.h"
#include "mezzo/ops/embedding/kernels.h"

namespace mezzo {

void look_up(Cpu, const Tensor& ids, const Tensor& table, const Tensor& out) {
  const Elements from(table);
  const Elements to(out);
  const int64_t width = table.size(1);
  const int32_t* rows = ids.data<int32_t>();
  for (int64_t i = 0; i < ids.numel(); ++i) {
    const bool known = rows[i] >= 0 && rows[i] < table.size(0);
    to.write(i * width, known ? from.read(rows[i] * width, width) : std::vector<float>(width, NAN));
  }
}

void place_rows(Cpu, const Tensor& ids, const Tensor& places, const Tensor& new_ids) {
  const std::span of_row(places.data<int32_t>(), places.numel());
  const int32_t* rows = ids.data<int32_t>();
  auto* to = new_ids.data<int32_t>();
  std::ranges::fill(of_row, -1);
  for (int32_t i = 0; i < ids.numel(); ++i) {
    const bool known = rows[i] >= 0 && rows[i] < places.numel();
    if (known && of_row[rows[i]] < 0) of_row[rows[i]] = i;
    to[i] = known ? of_row[rows[i]] : -1;
  }
}

void add_by_id(Cpu, const Tensor& ids, const Tensor& dy, const Tensor& totals) {
  const Elements from(dy);
  const int64_t width = totals.size(1);
  const int32_t* rows = ids.data<int32_t>();
  auto* to = totals.data<float>();
  for (int64_t i = 0; i < ids.numel(); ++i) {
    if (rows[i] < 0 || rows[i] >= totals.size(0)) continue;
    const std::vector<float> values = from.read(i * width, width);
    for (int64_t column = 0; column < width; ++column) to[rows[i] * width + column] += values[column];
  }
}

}  // namespace mezzo
