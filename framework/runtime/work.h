#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/device/device.h"
#include "mezzo/framework/runtime/device/hardware.h"

namespace mezzo {

inline void name_work(std::string_view op) {
  if (!thread_context().work.settled) thread_context().work.op = op;
}

// How messages and profiles name an op. The outermost layer has no path.
inline std::string layer_and_op(const std::string& layer, std::string_view op) {
  return (layer.empty() ? "" : layer + " ").append(op);
}

// What a GEMM tells a profile of itself.
struct WorkNote {
  double flops = 0;
  Math math = Math::kFp32;
  bool tensor_cores = false;
  std::string why;
  std::string misaligned;  // the sizes that Tensor Cores dislike, if any
};

// A launch that a planned GPU leaves out.
struct PlannedLaunch {
  std::string_view maker;  // "Mezzo", "generated", "cuBLASLt", "cuDNN" or "copy"
  const void* kernel = nullptr;
  int64_t blocks = 0;
  bool on_side_branch = false;
  // Of a generated kernel.
  std::string source;
  std::vector<std::string> ops;
};

class WorkWatcher {
 public:
  virtual ~WorkWatcher() = default;
  virtual void begin() = 0;
  virtual void end() = 0;
  virtual void touch(const void* memory, int64_t bytes) = 0;
  virtual void note(WorkNote note) = 0;
  virtual void launch(const PlannedLaunch&) {}
  virtual void match(std::string_view /*pattern*/) {}
};
// Surrounds the launch of an op's kernels, for the watcher and as an NVTX range.
class [[nodiscard]] WorkScope {
 public:
  // Kernels that are not Mezzo's own may write any tensor whose address they take.
  explicit WorkScope(Device device, bool own_kernels = true);
  ~WorkScope();
  WorkScope(const WorkScope&) = delete;
  WorkScope& operator=(const WorkScope&) = delete;

 private:
  Device device_;
  Scoped<bool> in_kernel_;
  Scoped<bool> in_own_kernel_;
};

}  // namespace mezzo
