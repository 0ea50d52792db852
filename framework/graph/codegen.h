#pragma once

#include <array>
#include <string>
#include <vector>

#include "mezzo/framework/graph/program.h"
#include "mezzo/framework/runtime/device/plan_cache.h"

namespace mezzo {

// CUDA source for a program. Sizes, strides and constants are arguments, so one kernel serves many shapes.
struct GeneratedKernel {
  using Argument = std::array<uint64_t, 2>;

  std::string source;
  // Those after the first, which is a KernelSchedule.
  std::vector<Argument> arguments;
  int depth;  // how many packs a thread has in flight
};
GeneratedKernel generate_cuda(const Program& program);

inline constexpr const char* kGeneratedName = "mezzo_fused";
// The problem under which kernel_choices() says that a kernel could not be compiled.
inline constexpr const char* kWithoutCompiler = "pointwise ops";

// A cubin for that compute capability, from the cache if it has one. Throws MachineError without NVRTC.
std::string compile_cuda(Cuda, const std::string& source, int capability, const PlanCache& cache);

}  // namespace mezzo
