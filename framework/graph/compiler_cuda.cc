#include <nvrtc.h>

#include "mezzo/framework/graph/codegen.h"
#include "mezzo/framework/runtime/device/context_cuda.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/shared_library.h"

// The name and the text of each header that generated kernels include, so that none has to be found at run time.
asm(R"(
  .pushsection .rodata
  mezzo_kernel_headers:
  .irp file, graph/generated.cuh, graph/schedule.h, kernels/activations.cuh, kernels/op.h, kernels/quick_math.cuh, kernels/rules.h, runtime/device/block.cuh, runtime/portable.h
  .asciz "mezzo/framework/\file"
  .incbin "framework/\file"
  .byte 0
  .endr
  .byte 0
  .popsection)");
extern "C" [[gnu::visibility("hidden")]] const char mezzo_kernel_headers[];

namespace mezzo {
namespace {

struct KernelHeaders {
  KernelHeaders() {
    const char* next = mezzo_kernel_headers;
    for (; *next != '\0'; next += std::string_view(next).size() + 1)
      (names.size() == texts.size() ? names : texts).push_back(next);
    hash = std::hash<std::string_view>()({mezzo_kernel_headers, next});
  }

  std::vector<const char*> names;
  std::vector<const char*> texts;
  size_t hash;
};

const SharedLibrary& nvrtc() {
  static const SharedLibrary library("libnvrtc.so.13", "NVRTC 13");
  return library;
}

#define MEZZO_NVRTC(name) MEZZO_IMPORT(nvrtc(), name)

std::string compile(const std::string& source, const KernelHeaders& headers, const std::string& architecture) {
  nvrtcProgram created = nullptr;
  require<MachineError>(MEZZO_NVRTC(nvrtcCreateProgram)(&created, source.c_str(), "fused.cu", std::ssize(headers.names),
                                                        headers.texts.data(), headers.names.data()) == NVRTC_SUCCESS,
                        "NVRTC did not start");
  const std::shared_ptr<_nvrtcProgram> program(created,
                                               [](nvrtcProgram own) { MEZZO_NVRTC(nvrtcDestroyProgram)(&own); });
  // With no contraction, an FP32 product rounds as it does op by op.
  const char* options[] = {architecture.c_str(), "--std=c++20", "--fmad=false", "--device-as-default-execution-space"};
  const bool succeeded = MEZZO_NVRTC(nvrtcCompileProgram)(created, std::size(options), options) == NVRTC_SUCCESS;
  size_t size = 0;
  (succeeded ? MEZZO_NVRTC(nvrtcGetCUBINSize) : MEZZO_NVRTC(nvrtcGetProgramLogSize))(created, &size);
  std::string result(size, '\0');
  (succeeded ? MEZZO_NVRTC(nvrtcGetCUBIN) : MEZZO_NVRTC(nvrtcGetProgramLog))(created, result.data());
  require<MachineError>(succeeded, "NVRTC did not compile a kernel: {}", result.c_str());
  return result;
}

}  // namespace

std::string compile_cuda(Cuda, const std::string& source, int capability, const PlanCache& cache) {
  static const KernelHeaders headers;
  const std::string architecture = fmt::format("--gpu-architecture=sm_{}", capability);
  const std::string key = fmt::format("{} {:x}\n{}", architecture, headers.hash, source);
  if (std::optional<std::string> known = cache.find(key)) return *std::move(known);
  std::string cubin = compile(source, headers, architecture);
  cache.store(key, cubin);
  return cubin;
}

}  // namespace mezzo
