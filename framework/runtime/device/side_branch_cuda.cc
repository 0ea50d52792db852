#include <array>
#include <deque>
#include <map>

#include "mezzo/framework/runtime/device/context_cuda.h"
#include "mezzo/framework/runtime/memory/allocation.h"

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

// On the others cuBLAS can give wrong results while it runs beside other work (NVIDIA's issue 5807900).
bool allows_branches(const CudaContext& context) {
  return context.capability / 10 != 10 && context.capability / 10 != 11;
}

struct Lanes {
  Lanes() {
    for (Stream& stream : streams) stream = cuda_context().is_planned ? nullptr : create_stream(0);
  }

  std::array<Stream, 8> streams;
};

}  // namespace

void fork_side_branch(Cuda, const std::function<void()>& work) {
  CudaContext& context = cuda_context();
  if (!allows_branches(context)) return work();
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

void record_side_by_side(Cuda, const std::vector<std::function<void()>>& jobs) {
  CudaContext& context = cuda_context();
  const auto& lanes = thread_context().kept<std::map<int, Lanes>>()[context.index].streams;
  const size_t at_once = allows_branches(context) ? lanes.size() : 1;
  cudaStream_t trunk = context.stream;
  for (size_t first = 0; first < jobs.size(); first += at_once) {
    // Or one job would be given the memory that another has freed.
    UseLog log{.outer = thread_context().use_log};
    const Scoped logged(thread_context().use_log, &log);
    const Event start = record_event(trunk);
    for (size_t i = first; i < std::min(first + at_once, jobs.size()); ++i) {
      const Scoped lane(context.stream, lanes[i - first].get());
      wait_for(context.stream, start);
      jobs[i]();
      wait_for(trunk, record_event(context.stream));
    }
  }
}

}  // namespace mezzo
