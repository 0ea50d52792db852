#include "mezzo/framework/runtime/device/context_cuda.h"

#include <nvtx3/nvToolsExt.h>

#include <atomic>
#include <bit>
#include <map>
#include <utility>

#include "mezzo/framework/runtime/capture/recording_lock.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/text.h"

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

int most_shared_memory(int capability) {
  return 1024 * (capability == 75 ? 64 : capability == 80 ? 163 : capability == 90 || capability == 100 ? 227 : 99);
}

int shared_memory_limit(int capability, int index) {
  const int own = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
  return capability == real_capability(index) ? own : std::min(own, most_shared_memory(capability));
}

Gpu described_by_driver(int index) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, index), "querying the GPU");
  return with_rated_clock({.name = properties.name,
                           .capability = capability_to_use(index),
                           .sm_count = attribute(cudaDevAttrMultiProcessorCount, index),
                           .clock_ghz = attribute(cudaDevAttrClockRate, index) / 1e6,
                           .bus_bits = attribute(cudaDevAttrGlobalMemoryBusWidth, index),
                           .memory_clock_ghz = attribute(cudaDevAttrMemoryClockRate, index) / 1e6,
                           .memory_gib = static_cast<double>(properties.totalGlobalMem) * 0x1p-30});
}

// Threads that feed a GPU have no context of their own.
bool is_planning() { return active() != nullptr && active()->is_planned; }

// A planned GPU's memory is addresses from here on, which no process can have.
constexpr uintptr_t kFirstPlannedAddress = uintptr_t{1} << 60;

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

bool plan_launch(PlannedLaunch launch) {
  if (!is_planning()) return false;
  launch.on_side_branch = active()->stream != active()->main;
  if (WorkWatcher* watcher = thread_context().watcher) watcher->launch(launch);
  return true;
}

void allow_shared_memory(const void* kernel, size_t bytes) {
  if (is_planning()) return;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes)),
             "preparing a kernel");
}

int blocks_per_sm_of(const void* kernel, int threads, size_t shared_bytes) {
  int blocks = 2;  // a plan does not know a kernel's registers
  if (!is_planning())
    check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes),
               "preparing a kernel");
  return blocks;
}

void launch_kernel(const void* kernel, const Grid& grid, void** arguments, bool waits) {
  CudaContext& context = cuda_context();
  if (context.stream == context.main) ++context.launches;
  if (context.is_planned)
    return void(plan_launch({"Mezzo", kernel, int64_t{grid.blocks.x} * grid.blocks.y * grid.blocks.z}));
  cudaLaunchAttribute attributes[2] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  const unsigned count = grid.cluster > 1 ? 2 : waits && context.capability >= 90 ? 1 : 0;
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes, context.stream, attributes, count};
  check_cuda(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

Event record_event(cudaStream_t stream, unsigned flags) {
  if (is_planning()) return nullptr;
  cudaEvent_t created = nullptr;
  check_cuda(cudaEventCreateWithFlags(&created, flags), "creating an event");
  Event event(created);
  check_cuda(cudaEventRecord(created, stream), "recording an event");
  return event;
}

void wait_for(cudaStream_t stream, const Event& event) {
  if (!is_planning()) check_cuda(cudaStreamWaitEvent(stream, event.get()), "ordering two streams");
}

Stream create_stream(int priority) {
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority), "creating a stream");
  return Stream(stream);
}

std::function<void()> await(cudaStream_t stream) {
  const std::shared_ptr<CUevent_st> event = record_event(stream, cudaEventDisableTiming | cudaEventBlockingSync);
  return [event] {
    if (event) check_cuda(cudaEventSynchronize(event.get()), "running queued work");
  };
}

CudaContext::CudaContext(int device_index)
    : index(device_index),
      is_planned(index >= Device::kFirstPlanned),
      gpu(is_planned ? known_gpus()[index - Device::kFirstPlanned].gpu : described_by_driver(index)),
      capability(gpu.capability),
      sm_count(gpu.sm_count),
      shared_memory_per_block(is_planned ? most_shared_memory(capability) : shared_memory_limit(capability, index)),
      own(is_planned ? nullptr : create_stream(-1)),
      side(is_planned ? nullptr : create_stream(0)),
      main(is_planned ? cudaStreamLegacy : own.get()),
      stream(main) {}

// Another thread may go on with this one's tensors.
CudaContext::~CudaContext() {
  if (!is_planned) cudaStreamSynchronize(own.get());
  active() = nullptr;
}

CudaContext& cuda_context() { return *active(); }

void activate(Cuda, int index) {
  auto& contexts = thread_context().kept<std::map<int, CudaContext>>();
  if (index < Device::kFirstPlanned) check_cuda(cudaSetDevice(index), "selecting the GPU");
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

void wait_until_idle(Cuda) {
  if (!is_planning()) check_cuda(cudaStreamSynchronize(active()->stream), "running queued work");
}

void wait_quietly(Cuda cuda, int index) noexcept try {
  if (active() == nullptr || index >= Device::kFirstPlanned) return;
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
  if (is_planning()) {
    static std::atomic<uintptr_t> next = kFirstPlannedAddress;
    return std::bit_cast<void*>(next.fetch_add(round_up(static_cast<int64_t>(bytes) + 1, 512)));
  }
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
  if (reinterpret_cast<uintptr_t>(memory) >= kFirstPlannedAddress) return;
  const auto lock = recording_lock();
  cudaFree(memory);
}

void queue_copy(Cuda, void* to, const void* from, size_t bytes) {
  if (plan_launch({"copy"})) return;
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
