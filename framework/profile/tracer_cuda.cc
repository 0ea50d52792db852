#include <cupti.h>
#include <cxxabi.h>

#include <map>
#include <mutex>

#include "mezzo/framework/profile/timeline.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/shared_library.h"

namespace mezzo {
namespace {

const SharedLibrary& library() {
  static const SharedLibrary cupti("libcupti.so.13", "CUPTI 13");
  return cupti;
}

#define CUPTI(function) MEZZO_IMPORT(library(), function)

void check(CUptiResult status) {
  if (status == CUPTI_SUCCESS) return;
  const char* text = "";
  CUPTI(cuptiGetResultString)(status, &text);
  fail<MachineError>("CUPTI cannot trace the GPU: {}. Is another profiler attached?", text);
}

// Tags reach kernels through the records of the calls that launched them.
constexpr CUpti_ActivityKind kKinds[] = {
    CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET,
    CUPTI_ACTIVITY_KIND_RUNTIME,           CUPTI_ACTIVITY_KIND_DRIVER, CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION};

// CUPTI's callbacks take no argument of ours, and may run on a thread of its own.
struct Inbox {
  std::mutex mutex;
  std::vector<std::pair<uint32_t, TracedKernel>> kernels;
  std::map<uint32_t, int64_t> tags;
  uint64_t origin = 0;
};

Inbox& inbox() {
  static Inbox box;
  return box;
}

// Without its return type, namespaces and arguments.
std::string readable(const char* mangled) {
  const std::unique_ptr<char, decltype(&std::free)> full(abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr),
                                                         std::free);
  std::string name = full ? full.get() : mangled;
  for (const std::string_view noise : {"void ", "mezzo::", "(anonymous namespace)::"}) {
    for (size_t at = name.find(noise); at != std::string::npos; at = name.find(noise)) name.erase(at, noise.size());
  }
  return name.substr(0, name.find_first_of(name.starts_with("cutlass::Kernel") ? "(" : "<("));
}

void receive(const CUpti_Activity* record) {
  const auto add = [](const auto* of, const std::string& name, const std::string& signature) {
    // Nanoseconds since 1970 would lose their last digits in a double.
    if (inbox().origin == 0) inbox().origin = of->start;
    const auto microseconds = [origin = inbox().origin](uint64_t time) {
      return static_cast<double>(static_cast<int64_t>(time - origin)) / 1e3;
    };
    inbox().kernels.emplace_back(
        of->correlationId, TracedKernel{name, signature, microseconds(of->start), microseconds(of->end), of->streamId});
  };
  if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    const auto* kernel = reinterpret_cast<const CUpti_ActivityKernel10*>(record);
    add(kernel, readable(kernel->name),
        fmt::format("{} {} {} {}", kernel->name, kernel->gridX, kernel->gridY, kernel->gridZ));
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
    add(reinterpret_cast<const CUpti_ActivityMemcpy6*>(record), "copy", "copy");
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
    add(reinterpret_cast<const CUpti_ActivityMemset4*>(record), "memset", "memset");
  } else if (record->kind == CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION) {
    const auto* link = reinterpret_cast<const CUpti_ActivityExternalCorrelation*>(record);
    inbox().tags[link->correlationId] = static_cast<int64_t>(link->externalId);
  }
}

void CUPTIAPI give_buffer(uint8_t** buffer, size_t* size, size_t* max_records) {
  *size = size_t{4} << 20;
  *buffer = static_cast<uint8_t*>(std::malloc(*size));
  *max_records = 0;
}

void CUPTIAPI take_buffer(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t filled) {
  const std::scoped_lock lock(inbox().mutex);
  for (CUpti_Activity* record = nullptr; CUPTI(cuptiActivityGetNextRecord)(buffer, filled, &record) == CUPTI_SUCCESS;)
    receive(record);
  std::free(buffer);
}

class Tracer final : public KernelTracer {
 public:
  Tracer() {
    check(CUPTI(cuptiActivityRegisterCallbacks)(give_buffer, take_buffer));
    for (const CUpti_ActivityKind kind : kKinds) check(CUPTI(cuptiActivityEnable)(kind));
    take();
  }
  ~Tracer() override {
    for (const CUpti_ActivityKind kind : kKinds) disable_(kind);
  }

  void open_tag(int64_t tag) override { CUPTI(cuptiActivityPushExternalCorrelationId)(kTagKind, tag); }
  void close_tag() override {
    uint64_t tag = 0;
    CUPTI(cuptiActivityPopExternalCorrelationId)(kTagKind, &tag);
  }

  std::vector<TracedKernel> take() override {
    check(CUPTI(cuptiActivityFlushAll)(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
    const std::scoped_lock lock(inbox().mutex);
    const auto tags = std::exchange(inbox().tags, {});
    std::vector<TracedKernel> kernels;
    for (auto& [launch, kernel] : std::exchange(inbox().kernels, {})) {
      if (const auto tag = tags.find(launch); tag != tags.end()) kernel.tag = tag->second;
      kernels.push_back(std::move(kernel));
    }
    std::ranges::stable_sort(kernels, {}, &TracedKernel::start);
    return kernels;
  }

 private:
  static constexpr auto kTagKind = CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM2;
  static inline std::mutex turn;

  std::scoped_lock<std::mutex> only_one_{turn};
  decltype(&cuptiActivityDisable) disable_ = CUPTI(cuptiActivityDisable);
};

}  // namespace

std::unique_ptr<KernelTracer> trace_kernels(Cuda) { return std::make_unique<Tracer>(); }

}  // namespace mezzo
