#include <algorithm>
#include <limits>

#include "mezzo/framework/runtime/capture/recording_lock.h"
#include "mezzo/framework/runtime/device/context_cuda.h"
#include "mezzo/framework/runtime/memory/allocation.h"

namespace mezzo {

std::function<void()> record_graph(Cuda, const std::function<void()>& work) {
  // A caller's stream may be the default one, which cannot record.
  CudaContext& context = cuda_context();
  if (context.is_planned) return work(), [] {};
  cudaStream_t stream = context.stream == context.side.get() ? context.stream : context.own.get();
  const Scoped own_main(context.main, context.own.get());
  const Scoped own_stream(context.stream, stream);
  const auto lock = recording_lock();
  // Relaxed, because the allocator may have to call cudaMalloc.
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "starting to record a graph");
  cudaGraph_t recorded = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &recorded) == cudaSuccess) cudaGraphDestroy(recorded);
    cudaGetLastError();
    throw;
  }
  check_cuda(cudaStreamEndCapture(stream, &recorded), "recording a graph");
  const Owned<cudaGraph_t, cudaGraphDestroy> graph(recorded);

  cudaGraphExec_t built = nullptr;
  check_cuda(cudaGraphInstantiate(&built, recorded, cudaGraphInstantiateFlagUseNodePriority), "building a graph");
  return [executable = std::shared_ptr<CUgraphExec_st>(built, cudaGraphExecDestroy)] {
    check_cuda(cudaGraphLaunch(executable.get(), cuda_context().stream), "launching a graph");
  };
}

BesideRecording::BesideRecording()
    : own_(thread_context().capturing ? create_stream(0) : nullptr),
      stream_(cuda_context().stream, own_ ? own_.get() : cuda_context().stream),
      no_log_(thread_context().use_log, own_ ? nullptr : thread_context().use_log) {}

BesideRecording::~BesideRecording() {
  if (own_) cudaStreamSynchronize(own_.get());
}

namespace {

double microseconds_of(const std::function<void()>& work) {
  cudaStream_t stream = cuda_context().stream;
  const Event start = record_event(stream, cudaEventDefault);
  work();
  const Event stop = record_event(stream, cudaEventDefault);
  wait_until_idle(Cuda{});
  float milliseconds = 0;
  check_cuda(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "timing a kernel");
  return milliseconds * 1e3;
}

}  // namespace

double time_in_microseconds(const std::function<void()>& work, double to_beat) {
  constexpr int kTrials = 3;
  constexpr double kLongRun = 5000;
  // Outside a graph, a shorter time may be that of the host's work.
  constexpr double kSurelyOnGpu = 150;
  // This thread's streams are idle before and after, so no memory needs keeping. Waiting for the whole GPU would break
  // a graph that another thread is recording.
  for (cudaStream_t own : {cuda_context().main, cuda_context().side.get()}) await(own)();
  const Scoped<UseLog*> no_log(thread_context().use_log, nullptr);
  const Scoped<WorkWatcher*> unwatched(thread_context().watcher, nullptr);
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

}  // namespace mezzo
