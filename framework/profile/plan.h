#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "mezzo/framework/runtime/device/device.h"

namespace mezzo {

struct PlannedKernel {
  std::string layer;
  bool backward = false;
  // Those whose work it does.
  std::vector<std::string> ops;
  // "Mezzo", "generated", "cuBLASLt", "cuDNN" or "copy".
  std::string maker;
  // Of each tensor that it is given, once.
  int64_t bytes = 0;
  double flops = 0;  // of a matmul, a convolution or attention
  bool on_side_branch = false;
  std::string source;  // of a generated kernel
};

// What one replay of a step launches. Where a GPU would time several kernels for an op, it holds the likeliest. A
// library's call counts as one kernel, and its workspace is left out.
struct StepPlan {
  int64_t bytes() const;

  Device device;
  std::vector<PlannedKernel> kernels;
  int64_t peak_bytes = 0;
  // How often each fusion pattern matched.
  std::map<std::string, int64_t> patterns;
};

// `step` must suit a CapturedStep, and its tensors must be on `device`, which is from Device::planned().
StepPlan plan_step(Device device, const std::function<void()>& step);

// Compiles its generated kernels into the cache, where a run on that GPU finds them. Returns how many differ.
int64_t compile_kernels(const StepPlan& plan);

}  // namespace mezzo
