#include <fmt/format.h>

#include "mezzo/framework/runtime/files.h"
#include "mezzo/tools/cli/commands/commands.h"
#include "mezzo/tools/cli/output/numerics_output.h"
#include "mezzo/vision/resume.h"
#include "mezzo/vision/setup.h"

namespace mezzo {

void numerics_command(Request request, Console& console) {
  config::Run& run = request.run;
  check_config(run);
  StepStatus status;
  if (!request.checkpoint.empty()) {
    const Checkpoint checkpoint = Checkpoint::load(request.checkpoint);
    if (config_of(checkpoint)) {
      run = continued_config(checkpoint, run, Wording::kCommandLine);
      status = checkpoint.status();
    }
    run.set_init(request.checkpoint);
  }
  const Setup setup = set_up(run, nullptr, console.notifier(), Wording::kCommandLine, Device::parse(run.device()));
  Module& model = *setup.model;
  const bool keeps_scale = status.steps > 0 && run.loss_scale().mode() == config::LossScale::dynamic;
  const float scale = keeps_scale ? status.loss_scale : make_optimizer(run, model, 1).status().loss_scale;

  const LoaderOptions options{run.batch_size(),   true, run.augment(), run.seed(), setup.card.statistics,
                              run.min_crop_area()};
  const Batch batch = Loader(setup.data.train, model.device(), options).next();
  const int64_t step = status.steps + 1;
  const std::string title = fmt::format("Numerics of {} in {} at step {}, on {} images of {}", run.model(),
                                        name_of(model.precision()), step, run.batch_size(), data_name(run));
  console.notice(title);
  const LossFunction loss = make_loss(run);
  const NumericsReport report = measure_numerics(model, [&] { return loss(model(batch.images), batch.labels); }, scale);
  if (!request.html.empty()) write_file(request.html, {numerics_page(report, title)});
  console.result(log_numerics(report, step, console), numerics_table(report));
}

}  // namespace mezzo
