#include <algorithm>

#include "mezzo/framework/runtime/require.h"
#include "mezzo/tools/cli/bench/commands.h"
#include "mezzo/tools/cli/commands/workload.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

// The median of seven trials. A trial in which a step is skipped does not count, because it leaves out the update.
double milliseconds_per_step(CapturedStep& step, const Optimizer& optimizer, int steps_per_trial) {
  std::vector<double> times;
  for (StepStatus before = optimizer.status(); times.size() < 7;) {
    const double start = seconds_since_start();
    for (int i = 0; i < steps_per_trial; ++i) step();
    const StepStatus after = optimizer.status();
    require<Diverged>(!after.halted, "the benchmark's steps are not finite at any loss scale");
    if (after.skipped_steps == before.skipped_steps)
      times.push_back((seconds_since_start() - start) * 1e3 / steps_per_trial);
    before = after;
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace

void bench_step_command(const Request& request, Console& console) {
  const config::Run& run = request.run;
  check_config(run);
  const Group& group = request.ranks->join(request.group, console);
  const ExecutionScope execution(request.execution());
  Workload workload(run, group);
  const Device device = workload.model->device();
  CapturedStep step(device, [&] { workload.step(); });

  step();
  synchronize(device);
  const double first_step_seconds = seconds_since_start();
  reset_peak_memory(device);
  step();  // records the graph
  synchronize(device);
  const double start = seconds_since_start();
  step();
  synchronize(device);
  const double milliseconds = milliseconds_per_step(
      step, workload.optimizer, static_cast<int>(group.smallest(seconds_since_start() - start < 0.1 ? 10 : 1)));
  const double rate = static_cast<double>(workload.batch_size * group.size()) / milliseconds * 1e3;
  const double peak_gib = static_cast<double>(memory_use(device).peak) * 0x1p-30;

  if (request.explain) explain_kernels(console);
  console.result({{"model", workload.name},
                  {"batch", workload.batch_size},
                  {"ranks", int64_t{group.size()}},
                  {"image_size", workload.side},
                  {"precision", std::string(name_of(workload.model->precision()))},
                  {"device", device.name()},
                  {"ms", milliseconds},
                  {"images_per_s", rate},
                  {"peak_gib", peak_gib},
                  {"first_step_s", first_step_seconds}},
                 fmt::format("{}\n{:.3f} ms a step, {:.0f} images/s, peak {:.2f} GiB, first step after {:.1f} s",
                             workload.description(run.device()), milliseconds, rate, peak_gib, first_step_seconds));
}

}  // namespace mezzo
