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

}  // namespace mezzo
