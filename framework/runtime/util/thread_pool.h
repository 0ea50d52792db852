#pragma once

#include <cstdint>
#include <functional>

namespace mezzo {

// $MEZZO_THREADS, or else the number of cores that this process may run on.
int thread_count();

// Calls work(begin, end) on consecutive ranges of `grain` that cover [0, count), and rethrows the failure of the
// earliest range. The ranges do not depend on the thread count, so neither do sums that are taken range by range.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work);

}  // namespace mezzo
