#include "mezzo/framework/runtime/util/thread_pool.h"

#include <sched.h>

#include <Eigen/ThreadPool>
#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <string_view>

#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

constexpr int kMaxThreads = 1024;

int configured_thread_count() {
  if (const char* setting = std::getenv("MEZZO_THREADS")) {
    const std::string_view text = setting;
    int count = 0;
    const char* end = std::from_chars(text.begin(), text.end(), count).ptr;
    require(end == text.end() && count >= 1 && count <= kMaxThreads, "MEZZO_THREADS must be 1 to {}, not '{}'",
            kMaxThreads, text);
    return count;
  }
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

Eigen::ThreadPool& helpers() {
  static Eigen::ThreadPool pool(thread_count() - 1);
  return pool;
}

}  // namespace

int thread_count() {
  static const int count = configured_thread_count();
  return count;
}

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work) {
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  int64_t failed_at = count;
  const auto drain = [&] {
    for (int64_t begin = next.fetch_add(grain); begin < count; begin = next.fetch_add(grain)) {
      try {
        work(begin, std::min(begin + grain, count));
      } catch (...) {
        const std::scoped_lock lock(mutex);
        if (begin < failed_at) failure = std::current_exception();
        failed_at = std::min(failed_at, begin);
        next = count;
      }
    }
  };

  int64_t helper_count = std::min<int64_t>(thread_count(), ceil_div(count, grain)) - 1;
  // A helper that waited for other helpers could wait for itself.
  if (helper_count < 0 || (helper_count > 0 && helpers().CurrentThreadId() >= 0)) helper_count = 0;
  Eigen::Barrier finished(static_cast<unsigned>(helper_count));
  for (int64_t i = 0; i < helper_count; ++i) {
    helpers().Schedule([&] {
      drain();
      finished.Notify();
    });
  }
  drain();
  finished.Wait();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace mezzo
