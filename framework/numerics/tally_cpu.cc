#include <algorithm>
#include <bit>
#include <mutex>

#include "mezzo/framework/numerics/tally.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"

namespace mezzo {

void tally(Cpu, const Tensor& tensor, const Tensor& counters) {
  const Elements elements(tensor);
  auto* totals = counters.data<int64_t>();
  std::mutex mutex;
  parallel_for(tensor.numel(), Elements::kChunk, [&](int64_t begin, int64_t end) {
    std::array<int64_t, kLargestBits> counts{};
    float largest = 0;
    for (const float value : elements.read(begin, end - begin)) {
      largest = std::max(largest, classify(value, [&](int counter) { ++counts[counter]; }));
    }
    const std::scoped_lock lock(mutex);
    std::transform(counts.begin(), counts.end(), totals, totals, std::plus());
    totals[kLargestBits] = std::max<int64_t>(totals[kLargestBits], std::bit_cast<int32_t>(largest));
  });
}

}  // namespace mezzo
