#pragma once

#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"

namespace mezzo {

// Calls work(row, values) for each row, and stores the values that it leaves in `out`, if there is one.
template <class Work>
void for_each_row(const Tensor& x, const Tensor& out, Work work) {
  const Elements from(x);
  const Elements to(out);
  const int64_t width = x.size(-1);
  parallel_for(x.numel() / width, ceil_div(Elements::kChunk, width), [&](int64_t begin, int64_t end) {
    std::vector<float> values(width);
    for (int64_t row = begin; row < end; ++row) {
      from.read(row * width, values);
      work(row, values);
      if (to) to.write(row * width, values);
    }
  });
}

}  // namespace mezzo
