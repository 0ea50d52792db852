#include "mezzo/framework/run/training_run.h"

#include "mezzo/framework/run/run_folder.h"
#include "mezzo/framework/run/stop_signals.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {
namespace {

// The place in the data and the schedule rest on these.
constexpr const char* kPlanKey = "mezzo.plan";

template <class Argument>
void add_to(std::function<void(const Argument&)>& callback,
            const std::type_identity_t<std::function<void(const Argument&)>>& more) {
  callback = [first = callback, more](const Argument& argument) {
    if (first) first(argument);
    more(argument);
  };
}

}  // namespace

TrainingRun::TrainingRun(TrainingRunOptions options) : options_(std::move(options)) {
  const Group& group = options_.group;
  group.together([&] {
    if (options_.folder.empty() || group.rank() > 0) return;
    folder_ = std::make_unique<RunFolder>(options_.folder, options_.resume, options_.wording);
    continued_ = folder_->last_checkpoint();
  });
  const std::string path = group.gather(continued_ ? continued_->source : "").front();
  group.together([&] {
    if (!continued_ && !path.empty()) continued_ = Checkpoint::load(path);
  });
}

TrainingRun::~TrainingRun() = default;

void TrainingRun::notice(const std::string& text) const {
  if (options_.on_notice) options_.on_notice(text);
}

void TrainingRun::begin(Module& model, Optimizer& optimizer, const TrainOptions& options) {
  if (has_begun_) return;
  const Group& group = options_.group;
  require(options.group.size() == 1 || options.group.size() == group.size(),
          "give the group of ranks to the TrainingRun's own options");
  const std::string plan = fmt::format("{} samples to a step and seed {}",
                                       options.batch_size * options.accumulate * group.size(), options.seed);
  if (config.empty()) metadata[kPlanKey] = plan;
  group.together([&] {
    if (!continued_) return;
    const auto theirs = continued_->metadata.find(kPlanKey);
    if (config.empty() && theirs != continued_->metadata.end())
      require(theirs->second == plan, "{}: it has {}, not {}; to change that, start in a new folder",
              continued_->source, theirs->second, plan);
    bookmark_ = continued_->restore(model, optimizer);
    notice(fmt::format("Resuming {} after step {}", continued_->source, optimizer.status().steps));
  });
  group.together([&] {
    if (folder_) folder_->begin(config, continued(), [this](const std::string& text) { notice(text); });
  });
  continued_.reset();
  has_begun_ = true;
}

void TrainingRun::write(const std::string& name, const std::string& content) const {
  if (folder_ && has_begun_) folder_->write(name, content);
}

TrainCallbacks TrainingRun::with_saving(TrainCallbacks callbacks, const Module& model,
                                        const Optimizer& optimizer) const {
  if (options_.stops_on_signals) {
    callbacks.should_stop = [own = callbacks.should_stop] { return StopSignals::received() != 0 || (own && own()); };
  }
  if (!folder_) return callbacks;
  add_to(callbacks.on_progress, [this](const Progress& progress) { folder_->note_progress(progress); });
  add_to(callbacks.on_epoch, [this](const Progress& progress) { folder_->note_epoch(progress); });
  add_to(callbacks.on_healing, [this](const Healing& healing) { folder_->note_healing(healing); });
  add_to(callbacks.on_checkpoint, [&, this](const Progress& progress) {
    Checkpoint checkpoint(model, &optimizer, progress.bookmark, true);
    checkpoint.metadata.insert(metadata.begin(), metadata.end());
    checkpoint.tensors.insert(tensors.begin(), tensors.end());
    if (card) card->attach_to(checkpoint);
    folder_->save(std::move(checkpoint), progress);
  });
  return callbacks;
}

Progress TrainingRun::run(Module& model, Optimizer& optimizer, TrainOptions options, const TrainCallbacks& callbacks,
                          const Loop& loop) {
  require(!has_trained_, "a TrainingRun trains once; make another on its folder to go on");
  begin(model, optimizer, options);
  has_trained_ = true;
  options.group = options_.group;
  options.wording = options_.wording;
  options.resume_from = bookmark_;
  std::optional<StopSignals> signals;
  if (options_.stops_on_signals) signals.emplace();
  try {
    Progress end = loop(options, with_saving(callbacks, model, optimizer));
    if (folder_) folder_->finish_saving();
    folder_.reset();
    return end;
  } catch (const std::exception&) {
    if (const std::unique_ptr<RunFolder> folder = std::move(folder_)) notice(folder->finish_saving());
    throw;
  }
}

Progress TrainingRun::train(Module& model, Optimizer& optimizer, const Dataset& data, const LossFunction& loss,
                            const TrainOptions& options, const TrainCallbacks& callbacks) {
  TrainOptions measured = options;
  if (measured.statistics.mean.empty()) measured.statistics = measure_pixels(data.train);
  // The run knows all of a card but the model's name.
  if (!card) card.emplace();
  if (card->classes.empty())
    card = {card->model,         card->small_images,          data.classes, data.train.format(),
            measured.statistics, data.train.is_multi_label(), card->options};
  return run(model, optimizer, measured, callbacks,
             [&](const auto&... rest) { return mezzo::train(model, optimizer, data, loss, rest...); });
}

Progress TrainingRun::train(Module& model, Optimizer& optimizer, const Samples& training, const Samples& validation,
                            const LossFunction& loss, const TrainOptions& options, const TrainCallbacks& callbacks) {
  return run(model, optimizer, options, callbacks,
             [&](const auto&... rest) { return mezzo::train(model, optimizer, training, validation, loss, rest...); });
}

Progress TrainingRun::train(Module& model, Optimizer& optimizer, BatchSource& training, BatchSource* validation,
                            const LossFunction& loss, const TrainOptions& options, const TrainCallbacks& callbacks) {
  return run(model, optimizer, options, callbacks,
             [&](const auto&... rest) { return mezzo::train(model, optimizer, training, validation, loss, rest...); });
}

}  // namespace mezzo
