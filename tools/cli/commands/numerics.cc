#include <fmt/format.h>

#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/gpt2.h"
#include "mezzo/models/weight_files.h"
#include "mezzo/tools/cli/commands/workload.h"
#include "mezzo/tools/cli/output/numerics_output.h"
#include "mezzo/vision/resume.h"
#include "mezzo/vision/setup.h"

namespace mezzo {

namespace {

void show(const CliRequest& request, Module& model, const BatchLoss& loss, float scale, int64_t step,
          const std::string& title, Console& console) {
  console.notice(title);
  const NumericsReport report = measure_numerics(model, loss, scale);
  if (!request.html.empty()) write_file(request.html, {numerics_page(report, title)});
  console.result(log_numerics(report, step, console), numerics_table(report));
  const auto unsafe = std::ranges::find_if(report.tensors, [](const TensorNumerics& tensor) {
    return !tensor.risk.empty() && tensor.risk != "near overflow";
  });
  if (request.checks && unsafe != report.tensors.end())
    fail<Inaccurate>("not safe: the {} of {}: {}", name_of(unsafe->kind), unsafe->layer, unsafe->risk);
}

// Every op keeps its result, so the batch is one row unless more are asked for.
void show_on_random_tokens(CliRequest& request, Console& console) {
  config::Run& run = request.run;
  require(run.data().empty(), "--data: {} is measured on random tokens", run.model());
  if (!run.has_batch_size()) run.set_batch_size(1);
  const Workload workload(request, {});
  if (const std::string file = request.checkpoint.empty() ? run.init() : request.checkpoint; !file.empty()) {
    const Checkpoint weights = WeightFiles(file, console.notifier()).weights();
    (weights.metadata.contains("mezzo.format_version") || dynamic_cast<Gpt2*>(workload.model.get()) == nullptr
         ? weights
         : Gpt2::from_transformers(weights))
        .restore(*workload.model);
  }
  show(
      request, *workload.model, [&] { return workload.loss(); }, workload.make_optimizer({}).status().loss_scale, 1,
      "Numerics of " + workload.description() + ", drawn at random", console);
}

}  // namespace

void numerics_command(CliRequest request, Console& console) {
  config::Run& run = request.run;
  for (const std::string& file : {run.model(), request.checkpoint}) {
    if (is_onnx_file(file)) return onnx_numerics_command(file, request, console);
  }
  check_config(run);
  require(request.inputs.empty() && !request.tolerance, "--inputs and --tolerance are for an ONNX file");
  require(!request.checks || !run.has_model() || model_entry(run.model()).context == 0,
          "--check: random tokens prove nothing; export the model to ONNX, and give --inputs");
  require(!request.checks || run.has_data() || !request.checkpoint.empty(), "--check needs real inputs: give --data");
  if (run.has_model() && model_entry(run.model()).context > 0) return show_on_random_tokens(request, console);
  require(request.length == 0, "--length: it is for a language model");
  StepStatus status;
  if (!request.checkpoint.empty()) {
    const Checkpoint checkpoint = PretrainedWeights::load(request.checkpoint).weights;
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

  LoaderOptions options{run.batch_size(), true, run.augment(), run.seed(), setup.card.statistics, run.min_crop_area()};
  options.augmentation.mirroring = train_options(run).augmentation.mirroring;
  options.balances_classes = train_options(run).balances_classes;
  const Batch batch = Loader(setup.data.train, model.device(), options).next();
  const int64_t step = status.steps + 1;
  const std::string title = fmt::format("Numerics of {} in {} at step {}, on {} images of {}", run.model(),
                                        name_of(model.precision()), step, run.batch_size(), data_name(run));
  const LossFunction loss = make_loss(run, model);
  show(request, model, [&] { return loss(model(batch.images), batch.labels); }, scale, step, title, console);
}

}  // namespace mezzo
