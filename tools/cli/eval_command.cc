#include <algorithm>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/tools/cli/setup.h"

namespace mezzo {
namespace {

// Of the data that it was trained on, a model is shown only what was held out.
Dataset load_unseen(const TrainedModel& trained, Console& console) {
  const config::Run& run = trained.run;
  require(trained.trained_on || run.has_data(), "eval needs --data PATH");
  DatasetOptions options = data_options(run, console);
  options.image_size = 0;
  if (run.data().empty()) return sample_dataset(options);
  std::error_code different;
  if (!std::filesystem::equivalent(run.data(), trained.trained_on.value_or(""), different))
    return load_validation(run.data(), options);
  console.notice("The model was trained on this data, so only its validation images count");
  return load_dataset(run.data(), options);
}

// Labels follow the classes' names. Where either side has only numbers, they stay as they are.
void relabel(Dataset& data, const ModelCard& card, const std::string& source) {
  std::map<std::string_view, int32_t> label_of;
  for (const std::string& name : card.classes) label_of.emplace(name, label_of.size());
  const auto is_numbered = [](const std::vector<std::string>& classes) {
    return classes == numbered_classes(classes.size());
  };
  const bool all_known =
      std::ranges::all_of(data.classes, [&](const std::string& name) { return label_of.contains(name); });
  if (!all_known && data.classes.size() == card.classes.size() &&
      (is_numbered(data.classes) || is_numbered(card.classes)))
    return;
  for (int32_t& label : data.validation.labels) {
    const auto found = label_of.find(data.classes[label]);
    require(found != label_of.end(), "{}: the model has no class '{}'", source, data.classes[label]);
    label = found->second;
  }
}

}  // namespace

void eval_command(const Request& request, Console& console) {
  // Timing kernels would take longer than one pass.
  const ExecutionScope execution({.deterministic = true});
  const TrainedModel trained(request);
  const config::Run& run = trained.run;
  Module& model = *trained.model;
  Dataset data = load_unseen(trained, console);
  relabel(data, trained.card, data_name(run));
  Loader loader = trained.loader_of(std::move(data.validation));
  const LossFunction loss = make_loss(run);
  const Evaluation result = evaluate(model, loader, loss);
  if (result.first_bad_batch) {
    loader.seek(*result.first_bad_batch);
    const Batch batch = loader.next();
    if (const auto blame = find_blame(model, [&] { return loss(model(batch.images), batch.labels); }))
      console.notice("The loss is not finite: " + blame->message());
  }
  console.result({{"top1", result.top1},
                  {"loss", result.loss},
                  {"images", result.images},
                  {"skipped_files", std::ssize(data.skipped)}},
                 fmt::format("top-1 {:.2f}%, loss {:.4f}, on {} images of {}", result.top1, result.loss, result.images,
                             data_name(run)));
}

}  // namespace mezzo
