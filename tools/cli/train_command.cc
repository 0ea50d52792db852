#include <fmt/format.h>

#include "mezzo/tools/cli/commands.h"
#include "mezzo/tools/cli/config_file.h"
#include "mezzo/tools/cli/numerics_output.h"
#include "mezzo/tools/cli/recipe.h"
#include "mezzo/tools/cli/text_file.h"

namespace mezzo {
namespace {

Console::Record record_of(const Progress& progress) {
  return {{"event", "epoch"},
          {"epoch", progress.epoch},
          {"steps", progress.status.steps},
          {"skipped_steps", progress.status.skipped_steps},
          {"loss_scale", progress.status.loss_scale},
          {"loss", progress.loss},
          {"validation_loss", progress.validation.loss},
          {"top1", progress.validation.top1},
          {"images_per_s", progress.images_per_second},
          {"seconds", seconds_since_start()}};
}

void report_epoch(const Progress& progress, Console& console) {
  console.notice(
      fmt::format("epoch {}/{}  loss {:.4f}  validation top-1 {:.2f}%  scale {:g}  skipped {}  {:.0f} images/s",
                  progress.epoch, progress.total_epochs, progress.loss, progress.validation.top1,
                  progress.status.loss_scale, progress.status.skipped_steps, progress.images_per_second));
  console.log(record_of(progress));
}

void report_skips(const Skips& skips, Console& console) {
  const std::string which = skips.count == 1 ? fmt::format("step {}", skips.last_step)
                                             : fmt::format("{} steps up to {}", skips.count, skips.last_step);
  console.notice(fmt::format("{} skipped; loss scale now {}{}", which, skips.loss_scale,
                             skips.blame ? ". " + skips.blame->message() : ""));
  Console::Record record{
      {"event", "skip"}, {"step", skips.last_step}, {"count", skips.count}, {"loss_scale", skips.loss_scale}};
  if (const std::optional<Blame>& blame = skips.blame) {
    record.insert(record.end(), {{"layer", blame->layer},
                                 {"op", blame->op},
                                 {"pass", std::string(name_of(blame->pass))},
                                 {"value", blame->nan ? "nan" : "inf"},
                                 {"cause", std::string(name_of(blame->cause))}});
  }
  console.log(record);
}

void report_numerics(const config::Run& run, int64_t step, const NumericsReport& report, Console& console) {
  const std::string title = fmt::format("Numerics of {} at step {}, on {}", run.model(), step, data_name(run));
  if (!console.json) console.notice(title + '\n' + numerics_table(report));
  console.log(log_numerics(report, step, console));
  if (!run.out().empty()) write_text(std::filesystem::path(run.out()) / "numerics.html", numerics_page(report, title));
}

}  // namespace

void train_command(Request request, Console& console) {
  config::Run& run = request.run;
  check_config(run);
  const Device device = Device::parse(run.device());
  const Dataset data = load_data(run);
  resolve_config(run, data);
  TrainOptions options = train_options(run);
  options.blame_every_skip = request.explain;

  const ExecutionScope execution({.deterministic = run.deterministic(), .fuse = request.fuse});
  const std::unique_ptr<Module> model = make_model(run, data, device);
  Optimizer optimizer = make_optimizer(run, *model, planned_steps(data, options));
  for (const Fault& fault : options.faults) model->layer(fault.layer);  // throws before anything is saved
  if (!run.out().empty()) save_config(run);

  const std::string precision(name_of(model->precision()));
  console.notice(fmt::format("Data: {}; {} training and {} validation images of {}x{}, {} classes", data_name(run),
                             data.train.size(), data.validation.size(), data.train.width, data.train.height,
                             data.classes.size()));
  console.notice(fmt::format("Training {} ({} parameters) in {} on {}", run.model(), model->parameter_count(),
                             precision, describe_device(device, run.device())));
  const TrainCallbacks callbacks{
      [&](const Progress& progress) { console.progress(progress); },
      [&](const Progress& progress) { report_epoch(progress, console); },
      [&](const Skips& skips) { report_skips(skips, console); },
      [&](const Blame& blame) { console.notice("validation is not finite: " + blame.message()); },
      [&](int64_t step, const NumericsReport& report) { report_numerics(run, step, report, console); }};
  const Progress end = train(*model, optimizer, data, make_loss(run), options, callbacks);
  if (request.explain) explain_kernels(console);

  Console::Record summary = record_of(end);
  summary.front().second = "end";
  summary.insert(
      summary.end(),
      {{"classes", data.classes}, {"model", run.model()}, {"device", device.name()}, {"precision", precision}});
  console.result(summary, fmt::format("top-1 {:.2f}% after {} steps ({} skipped) in {:.1f} s", end.validation.top1,
                                      end.status.steps, end.status.skipped_steps, seconds_since_start()));
}

}  // namespace mezzo
