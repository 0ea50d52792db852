#include <algorithm>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/tools/cli/bench/commands.h"
#include "mezzo/tools/cli/commands/workload.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

// The median. A trial in which a step is skipped does not count, because it leaves out the update.
double milliseconds_per_step(CapturedStep& step, const Optimizer& optimizer, int64_t rough_milliseconds) {
  const int steps_per_trial = rough_milliseconds < 100 ? 10 : 1;
  const size_t trials = rough_milliseconds < 1000 ? 7 : 3;
  std::vector<double> times;
  for (StepStatus before = optimizer.status(); times.size() < trials;) {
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

void bench_step_command(const CliRequest& request, Console& console) {
  const config::Run& run = request.run;
  check_config(run);
  const Group& group = request.ranks->join(request.group, console);
  const ExecutionScope execution(request.execution());
  const Workload workload(request, group);
  Optimizer optimizer = workload.make_optimizer(group);
  const int64_t batch_size = workload.run.batch_size();
  const Device device = workload.model->device();
  CapturedStep step(device, [&] { workload.step(optimizer); });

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
      step, optimizer, group.smallest(static_cast<int64_t>((seconds_since_start() - start) * 1e3)));
  const double rate = static_cast<double>(batch_size * run.accumulate() * group.size()) / milliseconds * 1e3;
  const double peak_gib = static_cast<double>(memory_use(device).peak) * 0x1p-30;

  if (request.explain) explain_kernels(console);
  const bool of_tokens = workload.length > 0;
  const std::string unit = of_tokens ? "tokens" : "images";
  const double units = rate * static_cast<double>(of_tokens ? workload.length : 1);
  console.result({{"model", workload.run.model()},
                  {"batch", batch_size},
                  {"ranks", int64_t{group.size()}},
                  {of_tokens ? "length" : "image_size", of_tokens ? workload.length : workload.size.height},
                  {"precision", std::string(name_of(workload.model->precision()))},
                  {"device", device.name()},
                  {"ms", milliseconds},
                  {unit + "_per_s", units},
                  {"peak_gib", peak_gib},
                  {"first_step_s", first_step_seconds}},
                 fmt::format("{}\n{:.3f} ms a step, {:.0f} {}/s, peak {:.2f} GiB, first step after {:.1f} s",
                             workload.description(), milliseconds, units, unit, peak_gib, first_step_seconds));
}

}  // namespace mezzo
