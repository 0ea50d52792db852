#include <cstdlib>
#include <deque>
#include <map>

#include "mezzo/framework/runtime/allocation.h"
#include "mezzo/framework/runtime/context_cuda.h"

namespace mezzo {
namespace {

// A job holds its inputs until the main stream has waited for it, so a longer lag costs memory.
constexpr size_t kMaxJobsInFlight = 4;

struct Job {
  UseLog log;
  Event done;
};

std::deque<Job>& jobs_in_flight() {
  return thread_context().kept<std::map<int, std::deque<Job>>>()[cuda_context().index];
}

}  // namespace

void fork_side_branch(Cuda, const std::function<void()>& work) {
  CudaContext& context = cuda_context();
  // There cuBLAS can give wrong results while it runs beside other work (NVIDIA's issue 5807900).
  if (context.capability / 10 == 10 || context.capability / 10 == 11) return work();
  std::deque<Job>& jobs = jobs_in_flight();
  if (jobs.size() == kMaxJobsInFlight) {
    wait_for(context.main, jobs.front().done);
    jobs.pop_front();
  }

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
