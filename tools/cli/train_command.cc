#include <fmt/format.h>

#include "mezzo/tools/cli/commands.h"
#include "mezzo/tools/cli/config_file.h"
#include "mezzo/tools/cli/recipe.h"

namespace mezzo {
namespace {

Console::Record record_of(const Progress& progress) {
  return {{"epoch", progress.epoch},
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

}  // namespace

void train_command(Request request, Console& console) {
  config::Run& run = request.run;
  check_config(run);
  const Device device = Device::parse(run.device());
  const Dataset data = load_data(run);
  resolve_config(run, data);
  const TrainOptions options = train_options(run);

  const ExecutionScope execution({.deterministic = run.deterministic(), .fuse = request.fuse});
  const std::unique_ptr<Module> model = make_model(run, data, device);
  Optimizer optimizer = make_optimizer(run, *model, planned_steps(data, options));
  if (!run.out().empty()) save_config(run);

  const std::string precision(name_of(model->precision()));
  console.notice(fmt::format("Data: {}; {} training and {} validation images of {}x{}, {} classes",
                             run.data().empty() ? "the embedded sample of Fashion-MNIST" : run.data(),
                             data.train.size(), data.validation.size(), data.train.width, data.train.height,
                             data.classes.size()));
  console.notice(fmt::format("Training {} ({} parameters) in {} on {}", run.model(), model->parameter_count(),
                             precision, describe_device(device, run.device())));
  const Progress end = train(*model, optimizer, data, make_loss(run), options,
                             {.on_progress = [&](const Progress& progress) { console.progress(progress); },
                              .on_epoch = [&](const Progress& progress) { report_epoch(progress, console); }});
  if (request.explain) explain_kernels(console);

  Console::Record summary = record_of(end);
  summary.insert(
      summary.end(),
      {{"classes", data.classes}, {"model", run.model()}, {"device", device.name()}, {"precision", precision}});
  console.result(summary, fmt::format("top-1 {:.2f}% after {} steps ({} skipped) in {:.1f} s", end.validation.top1,
                                      end.status.steps, end.status.skipped_steps, seconds_since_start()));
}

}  // namespace mezzo
