#include "mezzo/framework/runtime/context_cuda.h"

#include <nvtx3/nvToolsExt.h>

#include <map>
#include <utility>

#include "mezzo/framework/runtime/recording_lock.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/runtime/text.h"

namespace mezzo {
namespace {

// Null again once the thread has begun to exit.
CudaContext*& active() { return thread_context().gpu; }

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, which, index), "querying the GPU");
  return value;
}

// $MEZZO_CAPABILITY makes a GPU choose its kernels as an older one would, so that one machine can test them all.
int capability_to_use(int index) {
  const std::string asked = environment_variable("MEZZO_CAPABILITY");
  require(asked.empty() || asked == "75" || asked == "80", "MEZZO_CAPABILITY must be 75 or 80, not '{}'", asked);
  return asked.empty() ? real_capability(index) : std::min(real_capability(index), std::stoi(asked));
}

int shared_memory_limit(int capability, int index) {
  const int own = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
  return capability == real_capability(index) ? own : std::min(own, (capability == 75 ? 64 : 163) * 1024);
}

}  // namespace

int real_capability(int index) {
  return attribute(cudaDevAttrComputeCapabilityMajor, index) * 10 + attribute(cudaDevAttrComputeCapabilityMinor, index);
}

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  require<OutOfMemory>(status != cudaErrorMemoryAllocation, "out of GPU memory while {}", action);
  fail<MachineError>("GPU error while {}: {}", action, cudaGetErrorString(status));
}

void launch_kernel(const void* kernel, const Grid& grid, void** arguments, bool waits) {
  CudaContext& context = cuda_context();
  if (context.stream == context.main) ++context.launches;
  cudaLaunchAttribute attributes[2] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  const unsigned count = grid.cluster > 1 ? 2 : waits && context.capability >= 90 ? 1 : 0;
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes, context.stream, attributes, count};
  check_cuda(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

Event record_event(cudaStream_t stream, unsigned flags) {
  cudaEvent_t created = nullptr;
  check_cuda(cudaEventCreateWithFlags(&created, flags), "creating an event");
  Event event(created);
  check_cuda(cudaEventRecord(created, stream), "recording an event");
  return event;
}

void wait_for(cudaStream_t stream, const Event& event) {
  check_cuda(cudaStreamWaitEvent(stream, event.get()), "ordering two streams");
}

Stream create_stream(int priority) {
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority), "creating a stream");
  return Stream(stream);
}

std::function<void()> await(cudaStream_t stream) {
  const std::shared_ptr<CUevent_st> event = record_event(stream, cudaEventDisableTiming | cudaEventBlockingSync);
  return [event] { check_cuda(cudaEventSynchronize(event.get()), "running queued work"); };
}

CudaContext::CudaContext(int device_index)
    : index(device_index),
      capability(capability_to_use(index)),
      sm_count(attribute(cudaDevAttrMultiProcessorCount, index)),
      shared_memory_per_block(shared_memory_limit(capability, index)),
      own(create_stream(-1)),
      side(create_stream(0)),
      main(own.get()),
      stream(main) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, index), "querying the GPU");
  gpu = with_rated_clock({.name = properties.name,
                          .capability = capability,
                          .sm_count = sm_count,
                          .clock_ghz = attribute(cudaDevAttrClockRate, index) / 1e6,
                          .bus_bits = attribute(cudaDevAttrGlobalMemoryBusWidth, index),
                          .memory_clock_ghz = attribute(cudaDevAttrMemoryClockRate, index) / 1e6,
                          .memory_gib = static_cast<double>(properties.totalGlobalMem) * 0x1p-30});
}

// Another thread may go on with this one's tensors.
CudaContext::~CudaContext() {
  cudaStreamSynchronize(own.get());
  active() = nullptr;
}

CudaContext& cuda_context() { return *active(); }

void activate(Cuda, int index) {
  auto& contexts = thread_context().kept<std::map<int, CudaContext>>();
  check_cuda(cudaSetDevice(index), "selecting the GPU");
  active() = &contexts.try_emplace(index, index).first->second;
}

std::string gpu_obstacle(Cuda, int index) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed";
  if (driver < CUDART_VERSION / 1000 * 1000)
    return fmt::format("its driver is for CUDA {}.{}, and Mezzo needs CUDA 13, which is driver 580 or newer",
                       driver / 1000, driver % 1000 / 10);
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    return cudaGetErrorString(status);
  }
  if (index < 0 || index >= count) return fmt::format("this machine has {} GPU{}", count, count == 1 ? "" : "s");
  return why_not_supported(real_capability(index), compiled_capabilities(Cuda{}));
}

const Gpu& active_gpu(Cuda) { return active()->gpu; }

void wait_until_idle(Cuda) { check_cuda(cudaStreamSynchronize(active()->stream), "running queued work"); }

void wait_quietly(Cuda cuda, int index) noexcept try {
  if (active() == nullptr) return;
  const int previous = active()->index;
  activate(cuda, index);
  cudaStreamSynchronize(active()->main);
  activate(cuda, previous);
} catch (const std::exception&) {
  return;  // the next call reports the GPU's error
}

bool is_own_memory(Cuda, const void* memory) {
  cudaPointerAttributes attributes{};
  check_cuda(cudaPointerGetAttributes(&attributes, memory), "looking at a pointer");
  return attributes.type == cudaMemoryTypeManaged ||
         (attributes.type == cudaMemoryTypeDevice && attributes.device == active()->index);
}

uint64_t launches_so_far(Cuda) { return cuda_context().launches; }

CUstream_st* current_stream(Cuda) { return active()->stream; }

CUstream_st* switch_stream(Cuda, CUstream_st* stream) {
  wait_for(stream, record_event(active()->main));
  active()->stream = stream;
  return std::exchange(active()->main, stream);
}

void open_range(Cuda, const std::string& name) { nvtxRangePushA(name.c_str()); }
void close_range(Cuda) { nvtxRangePop(); }

void* acquire_memory(Cuda, size_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  check_cuda(status, "allocating memory");
  return memory;
}

void release_memory(Cuda, void* memory) noexcept {
  const auto lock = recording_lock();
  cudaFree(memory);
}

void queue_copy(Cuda, void* to, const void* from, size_t bytes) {
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, active()->stream), "copying memory");
}

std::shared_ptr<void> pinned_memory(Cuda, size_t bytes) {
  void* memory = nullptr;
  check_cuda(cudaMallocHost(&memory, bytes), "pinning host memory");
  return {memory, [](void* pinned) {
            const auto lock = recording_lock();
            cudaFreeHost(pinned);
          }};
}

std::function<void()> mark_queue(Cuda) { return await(active()->stream); }

}  // namespace mezzo
