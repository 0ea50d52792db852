// mezzo profile --plan

#include <fmt/ranges.h>

#include "mezzo/framework/profile/plan.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/tools/cli/commands/workload.h"

namespace mezzo {
namespace {

void report_kernels(const StepPlan& plan, Console& console) {
  size_t width = 5;
  for (const PlannedKernel& kernel : plan.kernels) width = std::max(width, kernel.layer.size());
  console.heading(
      fmt::format("{:<{}}  {:<8} {:>9} {:>9}  {:<9}  Ops", "Layer", width, "Pass", "MB", "MFLOP", "Kernel"));
  for (const PlannedKernel& kernel : plan.kernels) {
    const std::string pass = kernel.backward ? "backward" : "forward";
    console.result({{"event", "row"},
                    {"layer", kernel.layer},
                    {"pass", pass},
                    {"ops", kernel.ops},
                    {"kernel", kernel.maker},
                    {"bytes", kernel.bytes},
                    {"flops", kernel.flops}},
                   fmt::format("{:<{}}  {:<8} {:9.2f} {:9.1f}  {:<9}  {}{}", kernel.layer, width, pass,
                               static_cast<double>(kernel.bytes) / 1e6, kernel.flops / 1e6, kernel.maker,
                               fmt::join(kernel.ops, ", "), kernel.on_side_branch ? "; on the side branch" : ""));
  }
}

}  // namespace

void plan_command(const CliRequest& request, Console& console) {
  require(request.html.empty() && request.trace.empty(), "--plan times nothing, so it has no --html or --trace");
  const Workload workload(request, {});
  Optimizer optimizer = workload.make_optimizer({});
  console.notice("Plan of " + workload.description());
  const StepPlan plan = plan_step(workload.model->device(), [&] { workload.step(optimizer); });
  if (request.explain) explain_kernels(console);
  report_kernels(plan, console);
  if (request.compiles) console.notice(fmt::format("{} generated kernels are compiled", compile_kernels(plan)));
  std::vector<std::string> patterns;
  patterns.reserve(plan.patterns.size());
  for (const auto& [name, count] : plan.patterns) patterns.push_back(fmt::format("{} x {}", count, name));
  const double peak_gib = static_cast<double>(plan.peak_bytes) * 0x1p-30;
  console.result({{"model", workload.run.model()},
                  {"batch", int64_t{workload.run.batch_size()}},
                  {"gpu", plan.device.description()},
                  {"kernels", std::ssize(plan.kernels)},
                  {"bytes", plan.bytes()},
                  {"peak_gib", peak_gib},
                  {"patterns", patterns}},
                 fmt::format("\nA step launches {} kernels, which move {:.2f} GB. Its tensors take {:.2f} GiB at most.",
                             plan.kernels.size(), static_cast<double>(plan.bytes()) / 1e9, peak_gib));
}

}  // namespace mezzo
