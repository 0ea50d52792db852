#include "mezzo/framework/profile/plan.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "mezzo/framework/graph/captured_step.h"
#include "mezzo/framework/graph/codegen.h"
#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/thread_pool.h"

namespace mezzo {
namespace {

// A kernel gets the tensors whose addresses its op has taken since the op's last launch.
class Planner final : public WorkWatcher {
 public:
  explicit Planner(StepPlan& plan) : kernels_(plan.kernels), patterns_(plan.patterns) {}

  void begin() override { open_.push_back({.first_kernel = kernels_.size()}); }
  void end() override {
    const Scope& scope = open_.back();
    const auto own = kernels_.begin() + static_cast<int64_t>(scope.first_kernel);
    if (own != kernels_.end())
      std::ranges::max_element(own, kernels_.end(), {}, &PlannedKernel::bytes)->flops += scope.flops;
    open_.pop_back();
  }
  void touch(const void* memory, int64_t bytes) override { open_.back().touched[memory] = bytes; }
  void note(WorkNote note) override { open_.back().flops += note.flops; }
  void match(std::string_view pattern) override { ++patterns_[std::string(pattern)]; }

  void launch(const PlannedLaunch& launch) override {
    const WorkLabel& label = thread_context().work;
    PlannedKernel& kernel = kernels_.emplace_back(label.layer, label.backward, launch.ops, std::string(launch.maker));
    if (kernel.ops.empty()) kernel.ops = ops_of(label.pattern.empty() ? label.op : label.pattern);
    for (const auto& [memory, bytes] : std::exchange(open_.back().touched, {}))
      kernel.bytes += open_.size() > 1 ? bytes : 0;
    kernel.on_side_branch = launch.on_side_branch;
    kernel.source = launch.source;
  }

 private:
  struct Scope {
    size_t first_kernel = 0;
    std::map<const void*, int64_t> touched;
    double flops = 0;
  };

  // A pattern's name lists them, as in "conv2d + batch_norm".
  static std::vector<std::string> ops_of(std::string_view name) {
    std::vector<std::string> ops;
    for (const auto op : std::views::split(name, std::string_view(" + "))) ops.emplace_back(op.begin(), op.end());
    return ops;
  }

  std::vector<PlannedKernel>& kernels_;
  std::map<std::string, int64_t>& patterns_;
  std::vector<Scope> open_{1};
};

}  // namespace

int64_t StepPlan::bytes() const {
  int64_t total = 0;
  for (const PlannedKernel& kernel : kernels) total += kernel.bytes;
  return total;
}

StepPlan plan_step(Device device, const std::function<void()>& step) {
  require(device.is_planned(), "plan_step: the device must be from Device::planned(), not {}", device.name());
  StepPlan plan{device};
  CapturedStep captured(device, step);
  captured();
  synchronize(device);
  reset_peak_memory(device);
  Planner planner(plan);
  const Scoped<WorkWatcher*> watching(thread_context().watcher, &planner);
  captured();
  plan.peak_bytes = memory_use(device).peak;
  return plan;
}

int64_t compile_kernels(const StepPlan& plan) {
  std::set<std::string> distinct;
  for (const PlannedKernel& kernel : plan.kernels) {
    if (!kernel.source.empty()) distinct.insert(kernel.source);
  }
  const std::vector sources(distinct.begin(), distinct.end());
  const int capability = describe_gpu(plan.device).capability;
  if_cuda(plan.device, [&](auto cuda) {
    parallel_for(std::ssize(sources), 1, [&](int64_t i, int64_t) {
      compile_cuda(cuda, sources[i], capability, PlanCache(cache_folder("kernels")));
    });
  });
  return std::ssize(sources);
}

}  // namespace mezzo
