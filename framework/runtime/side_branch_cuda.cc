#include <cstdlib>
#include <deque>
#include <map>

#include "mezzo/framework/runtime/allocation.h"
#include "mezzo/framework/runtime/context_cuda.h"

namespace mezzo {
namespace {

// A job holds its inputs until the main stream has waited for it, so a longer lag costs memory.
// A wait costs the main stream a microsecond or so, which tells where the jobs are small.
constexpr size_t kJobsInFlight = 4;

struct Job {
  UseLog log;
  Event done;
};

std::deque<Job>& jobs_in_flight() {
  return thread_context().kept<std::map<int, std::deque<Job>>>()[cuda_context().index];
}

int64_t bytes_held_by(const std::deque<Job>& jobs) {
  int64_t bytes = 0;
  for (const Job& job : jobs) {
    for (const auto& allocation : job.log.used) bytes += allocation->bytes();
  }
  return bytes;
}

}  // namespace

void fork_side_branch(Cuda, const std::function<void()>& work) {
  CudaContext& context = cuda_context();
  // There cuBLAS can give wrong results while it runs beside other work (NVIDIA's issue 5807900).
  if (context.capability / 10 == 10 || context.capability / 10 == 11) return work();
  std::deque<Job>& jobs = jobs_in_flight();
  Event oldest;
  while (jobs.size() >= kJobsInFlight + trial("TRY_JOBS") && bytes_held_by(jobs) > int64_t{trial("TRY_HELD")} << 20) {
    oldest = std::move(jobs.front().done);
    jobs.pop_front();
  }
  if (oldest) wait_for(context.main, oldest);

  wait_for(context.side.get(), record_event(context.main));
  Job& job = jobs.emplace_back(Job{.log = {.outer = thread_context().use_log}});
  const Scoped log(thread_context().use_log, &job.log);
  const Scoped stream(context.stream, context.side.get());
  work();
  job.done = record_event(context.side.get());
}

void join_side_branch(Cuda) {
  std::deque<Job> jobs;
  jobs.swap(jobs_in_flight());
  if (!jobs.empty()) wait_for(cuda_context().main, record_event(cuda_context().side.get()));
}

}  // namespace mezzo
