#include "mezzo/vision/image_run.h"

#include "mezzo/framework/io/run_state.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/vision/config_file.h"
#include "mezzo/vision/resume.h"
#include "mezzo/vision/setup.h"

namespace mezzo {
namespace {

ExecutionOptions execution_for(const config::Run& run) {
  ExecutionOptions options = execution();
  options.deterministic = options.deterministic || run.deterministic();
  return options;
}

// It may be the user's own file.
void keep_another_config(const config::Run& run, Wording wording) {
  const std::filesystem::path path = std::filesystem::path(run.out()) / "config.textproto";
  std::error_code missing;
  require(!std::filesystem::exists(path, missing) || config_text(read_config(path)) == config_text(run),
          "{} belongs to another run; choose another {}", path.string(),
          wording == Wording::kCommandLine ? "--out" : "folder");
}

}  // namespace

struct ImageRun::Parts {
  config::Run config;
  std::optional<TrainingRun> run;
  Setup setup;
  TrainOptions options;
  std::optional<Optimizer> optimizer;
  LossFunction loss;
};

ImageRun::ImageRun(const RunConfig& config, const ImageRunOptions& options)
    : parts_(std::make_unique<Parts>(config.fields().run)) {
  const Group& group = options.group;
  const Notify notify = options.on_notice ? options.on_notice : [](const std::string&) {};
  config::Run& fields = parts_->config;
  group.together([&] {
    check_config(fields);
    require(!fields.out().empty() || (!options.resume && fields.checkpoint_every() == 0),
            "resume and checkpoint_every need the config's out");
  });
  TrainingRun& run = parts_->run.emplace(
      TrainingRunOptions{fields.out(), options.resume, group, options.stops_on_signals, options.wording, notify});
  const Checkpoint* last = run.continued();
  group.together([&] {
    if (last != nullptr) fields = continued_config(*last, fields, options.wording);
  });

  const ExecutionScope execution(execution_for(fields));
  group.together([&] {
    const int first_ranks = last != nullptr ? ranks_of(*last) : group.size();
    const Setup& setup = parts_->setup =
        set_up(fields, last, notify, options.wording, device_of(fields, group), first_ranks);
    TrainOptions& plan = parts_->options = train_options(fields);
    plan.blame_every_skip = options.blame_every_skip;
    plan.statistics = setup.card.statistics;
    plan.group = group;
    const Tensor weights = class_weights_of(fields, setup.data, setup.model->device());
    parts_->loss = make_loss(fields, *setup.model, weights);
    keep_images_per_step(plan, first_ranks, notify);
    parts_->optimizer = make_optimizer(fields, *setup.model, planned_steps(setup.data, plan));
    check_faults(*setup.model, plan);
    if (last != nullptr) {
      const Counters counters = read_counters(*last);
      const bool goes_on =
          !has_finished(counters.status.steps, counters.bookmark, planned_steps(setup.data, plan), plan);
      const std::string changes = check_continuation(*last, fields, setup.data, options.wording);
      if (goes_on && !changes.empty()) notify("Changed since the checkpoint: " + changes);
    }
    if (!options.resume && !fields.out().empty() && group.rank() == 0) keep_another_config(fields, options.wording);
    run.card = setup.card;
    run.metadata = metadata_of(fields, setup.data, first_ranks);
    run.config = config_text(fields);
  });
  require_same_config(fields, group);
  run.begin(model(), *parts_->optimizer, parts_->options);
  if (const std::string& notice = parts_->setup.notice_of_mirroring; !notice.empty()) notify(notice);
}

ImageRun::~ImageRun() = default;

Progress ImageRun::train(const TrainCallbacks& callbacks) {
  const ExecutionScope execution(execution_for(parts_->config));
  return parts_->run->train(model(), *parts_->optimizer, data(), parts_->loss, parts_->options, callbacks);
}

void ImageRun::write(const std::string& name, const std::string& content) const { parts_->run->write(name, content); }

RunConfig ImageRun::config() const { return RunConfig({parts_->config}); }
const Dataset& ImageRun::data() const { return parts_->setup.data; }
Module& ImageRun::model() const { return *parts_->setup.model; }

}  // namespace mezzo
