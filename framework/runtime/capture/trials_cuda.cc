// Times kernels for the tuners.

#include <algorithm>
#include <limits>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/device/context_cuda.h"
#include "mezzo/framework/runtime/memory/allocation.h"

namespace mezzo {
namespace {

// Outside a graph, a shorter time may be that of the host's work.
constexpr double kSurelyOnGpu = 150;

// This thread's streams are idle before and after, so no memory needs keeping. Waiting for the whole GPU would break
// a graph that another thread is recording.
struct Trials {
  Trials() {
    for (cudaStream_t own : {cuda_context().main, cuda_context().side.get()}) await(own)();
  }

  Scoped<UseLog*> no_log{thread_context().use_log, nullptr};
  Scoped<WorkWatcher*> unwatched{thread_context().watcher, nullptr};
};

// Of each, one right behind the other.
std::vector<double> microseconds_of_all(const std::vector<std::function<void()>>& all) {
  std::vector<Event> marks;
  marks.push_back(record_event(cuda_context().stream, cudaEventDefault));
  for (const auto& work : all) {
    work();
    marks.push_back(record_event(cuda_context().stream, cudaEventDefault));
  }
  wait_until_idle(Cuda{});
  std::vector<double> times;
  for (size_t i = 0; i < all.size(); ++i) {
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, marks[i].get(), marks[i + 1].get()), "timing a kernel");
    times.push_back(milliseconds * 1e3);
  }
  return times;
}

double microseconds_of(const std::function<void()>& work) { return microseconds_of_all({work})[0]; }

}  // namespace

double time_in_microseconds(const std::function<void()>& work, double to_beat) {
  constexpr int kTrials = 3;
  constexpr double kLongRun = 5000;
  const Trials trials;
  work();  // loads the kernels, and fills the pool so that recording takes no new memory
  const double once = microseconds_of(work);
  if (once > std::max(1.3 * to_beat, kSurelyOnGpu)) return once;
  // Short runs are the noisiest, and cheap to repeat.
  const int runs = once < 25 ? 16 : 4;
  const auto launch = record_graph(Cuda{}, [&] {
    for (int run = 0; run < runs; ++run) work();
  });

  double best = std::numeric_limits<double>::max();
  for (int trial = 0; trial < kTrials; ++trial) {
    // Behind other work, the time leaves out the host's, which varies by more than short runs differ.
    if (std::min(once, best) < kSurelyOnGpu) launch();
    best = std::min(best, microseconds_of(launch) / runs);
    // Noise is nothing beside a long run, or beside a clear loss once the graph has been uploaded.
    if (best > kLongRun || best > 1.15 * to_beat + (trial == 0 ? 5 : 0)) break;
  }
  return best;
}

// Long runs bring a GPU to its power limit, where its clock falls by a fifth at once. So they take turns, and only the
// times of one round are compared.
std::vector<double> relative_times(const std::vector<std::function<void()>>& ways) {
  constexpr size_t kRounds = 5;
  std::vector<double> times = {time_in_microseconds(ways[0])};
  if (times[0] < kSurelyOnGpu) {
    for (size_t i = 1; i < ways.size(); ++i) times.push_back(time_in_microseconds(ways[i], std::ranges::min(times)));
    return times;
  }
  const Trials trials;
  std::vector<std::function<void()>> turns;
  for (size_t round = 0; round <= kRounds; ++round) turns.insert(turns.end(), ways.begin(), ways.end());
  const std::vector<double> all = microseconds_of_all(turns);  // the first round loads the kernels
  times.clear();
  for (size_t i = 0; i < ways.size(); ++i) {
    std::vector<double> ratios;
    for (size_t round = 1; round <= kRounds; ++round)
      ratios.push_back(all[round * ways.size() + i] / all[round * ways.size()]);
    std::ranges::sort(ratios);
    times.push_back(ratios[kRounds / 2]);
  }
  return times;
}

}  // namespace mezzo
