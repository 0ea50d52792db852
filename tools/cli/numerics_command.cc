#include <fmt/format.h>

#include "mezzo/tools/cli/commands.h"
#include "mezzo/tools/cli/numerics_output.h"
#include "mezzo/tools/cli/recipe.h"
#include "mezzo/tools/cli/text_file.h"

namespace mezzo {

void numerics_command(Request request, Console& console) {
  config::Run& run = request.run;
  check_config(run);
  const Device device = Device::parse(run.device());
  const Dataset data = load_data(run);
  resolve_config(run, data);
  const std::unique_ptr<Module> model = make_model(run, data, device);
  const float scale = make_optimizer(run, *model, 1).status().loss_scale;

  const Batch batch = Loader(data.train, device, {run.batch_size(), true, run.augment(), run.seed()}).next();
  const std::string title = fmt::format("Numerics of {} in {} at its first step, on {} images of {}", run.model(),
                                        name_of(model->precision()), run.batch_size(), data_name(run));
  console.notice(title);
  const LossFunction loss = make_loss(run);
  const NumericsReport report =
      measure_numerics(*model, [&] { return loss((*model)(batch.images), batch.labels); }, scale);
  if (!request.html.empty()) write_text(request.html, numerics_page(report, title));
  console.result(log_numerics(report, 1, console), numerics_table(report));
}

}  // namespace mezzo
