#include <algorithm>

#include "mezzo/framework/tensor/elements.h"
#include "mezzo/ops/shape/padding.h"

namespace mezzo {

void copy_rows(Cpu, const Tensor& from, const Tensor& to, RowWidths widths) {
  const Elements in(from);
  const Elements out(to);
  std::vector<float> row(widths.to);
  for (int64_t i = 0; i < to.numel() / widths.to; ++i) {
    std::ranges::fill(row, 0);
    if (i * widths.from < from.numel())
      in.read(i * widths.from, std::span(row).first(std::min(widths.from, widths.to)));
    out.write(i * widths.to, row);
  }
}

}  // namespace mezzo
