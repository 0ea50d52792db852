#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/tools/cli/commands/workload.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

// A skipped step leaves out the update, so the scale must have settled.
void settle_loss_scale(const Workload& workload, Optimizer& optimizer) {
  do {
    workload.step(optimizer);
    require<Diverged>(!optimizer.status().halted, "the steps are not finite at any loss scale");
  } while (optimizer.status().skips_in_a_row > 0);
}

void report_rows(const Profile& profile, Console& console) {
  size_t width = 0;
  for (const ProfileRow& row : profile.rows) width = std::max(width, row.name().size());
  console.heading(fmt::format("{:<{}} {:>9} {:>9} {:>8} {:>7}  {:<10} {:>5}  {:<12}  Kernel, and why", "Layer and op",
                              width, "us", "MFLOP", "MB", "FLOP/B", "Bound by", "Share", "Unit"));
  for (const ProfileRow& row : profile.rows) {
    const std::string bound = row.is_memory_bound() ? "memory" : "arithmetic";
    console.result(
        {{"event", "row"},
         {"layer", row.layer},
         {"op", row.op},
         {"pass", row.backward ? "backward" : "forward"},
         {"us", row.time},
         {"flops", row.flops},
         {"bytes", row.bytes},
         {"flop_per_byte", row.intensity()},
         {"unit", std::string(profile.unit_of(row))},
         {"kernel", row.kernel},
         {"why", row.why},
         {"bound", bound},
         {"share_of_bound", row.share_of_bound()}},
        fmt::format("{:<{}} {:9.1f} {:9.1f} {:8.2f} {:7.1f}  {:<10} {:4.0f}%  {:<12}  {:.40}{}{}", row.name(), width,
                    row.time, row.flops / 1e6, row.bytes / 1e6, row.intensity(), bound, 100 * row.share_of_bound(),
                    profile.unit_of(row), row.kernel, row.why.empty() ? "" : "; ", row.why));
  }
}

}  // namespace

void profile_command(const CliRequest& request, Console& console) {
  check_config(request.run);
  const ExecutionScope execution(request.execution());
  if (request.plans) return plan_command(request, console);
  const Group& group = request.ranks->join(request.group, console);
  const Workload workload(request, group);
  Optimizer optimizer = workload.make_optimizer(group);
  const std::string title = "Profile of " + workload.description();
  console.notice(title);
  settle_loss_scale(workload, optimizer);
  const Profile profile = profile_step(workload.model->device(), [&] { workload.step(optimizer); });
  if (group.rank() > 0) return;
  if (!request.html.empty()) write_file(request.html, {profile_page(profile, title)});
  if (!request.trace.empty()) write_file(request.trace, {profile_trace(profile)});
  if (request.explain) explain_kernels(console);

  report_rows(profile, console);
  std::string text =
      fmt::format("\nA step takes {:.3f} ms, and the rows add up to {:.3f} ms. Advice, by the time at stake:",
                  profile.step_time / 1e3, profile.kernel_time / 1e3);
  std::vector<std::string> all;
  for (const Advice& advice : profile.advice)
    text += "\n  " + all.emplace_back(fmt::format("{:.3f} ms: {}", advice.time_at_stake / 1e3, advice.text));
  console.result({{"model", workload.run.model()},
                  {"batch", int64_t{workload.run.batch_size()}},
                  {"device", profile.device.name()},
                  {"ms", profile.step_time / 1e3},
                  {"kernel_ms", profile.kernel_time / 1e3},
                  {"advice", all}},
                 text);
}

}  // namespace mezzo
