#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "mezzo/framework/runtime/device/hardware.h"

namespace mezzo {

// One op of one layer, in one direction. Times are in microseconds.
struct ProfileRow {
  std::string layer;
  std::string op;
  bool backward = false;
  double time = 0;
  double flops = 0;  // a GEMM's; else one for each 4 bytes moved
  double bytes = 0;  // each tensor that its kernels touch, once a launch
  int64_t kernels = 0;
  std::string kernel;  // the one that took longest
  bool is_gemm = false;
  Math math = Math::kFp32;
  bool tensor_cores = false;
  std::string why;
  std::string misaligned;  // the sizes that Tensor Cores dislike
  // The least that it could take at the peak of memory, and at that of its unit.
  double memory_floor = 0;
  double arithmetic_floor = 0;

  double intensity() const { return bytes > 0 ? flops / bytes : 0; }
  bool is_memory_bound() const { return memory_floor >= arithmetic_floor; }
  double floor() const { return std::max(memory_floor, arithmetic_floor); }
  // Above 1 where the data came from a cache.
  double share_of_bound() const { return time > 0 ? floor() / time : 0; }
  // "layer1.0.conv1 conv2d backward"
  std::string name() const;
};

struct Advice {
  double time_at_stake = 0;
  std::string text;
};

struct KernelSpan {
  size_t row = 0;
  std::string kernel;
  double start = 0;
  double time = 0;
  int branch = 0;  // 0 for the main stream
};

struct Roof {
  std::string unit;
  double tflops = 0;
};

struct Profile {
  Device device;
  std::string device_name;
  // The GPU's peaks. For the CPU, and for a GPU of unknown architecture, the best that any row reached.
  double bandwidth_gb_s = 0;
  std::vector<Roof> roofs;
  double step_time = 0;          // timed from outside, with no tracing
  double kernel_time = 0;        // of the traced step, in which any kernel ran
  std::vector<ProfileRow> rows;  // in the order in which they began
  std::vector<Advice> advice;    // the most time first
  std::vector<KernelSpan> timeline;

  std::string_view unit_of(const ProfileRow& row) const {
    return !device.is_cuda() ? "CPU" : row.tensor_cores ? "Tensor Cores" : "CUDA cores";
  }
};

// Runs `step`, which must suit a CapturedStep, about a dozen times, and times the kernels of one replay. On a GPU this
// needs CUPTI, and throws MachineError without it.
Profile profile_step(Device device, const std::function<void()>& step);

// One self-contained HTML page, with a roofline plot.
std::string profile_page(const Profile& profile, std::string_view title);
// That plot alone, as SVG.
std::string roofline_plot(const Profile& profile);
// Trace-event JSON, which Perfetto opens.
std::string profile_trace(const Profile& profile);

}  // namespace mezzo
