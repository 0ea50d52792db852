#include "mezzo/framework/run/training_run.h"

#include "mezzo/framework/run/run_folder.h"
#include "mezzo/framework/run/stop_signals.h"
#include "mezzo/framework/run/stored_record.h"
#include "mezzo/framework/runtime/util/require.h"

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
  });
  const std::string last = group.gather(folder_ ? folder_->last_checkpoint() : "").front();
  const std::string sound = group.gather(folder_ ? folder_->sound_checkpoint() : "").front();
  group.together([&] {
    if (last.empty()) return;
    continued_ = Checkpoint::load(last);
    continued_card_ = ModelCard::stored_in(*continued_);
    try {
      if (!sound.empty()) sound_ = Checkpoint::load(sound);
      if (sound_ && sound_->status().steps > continued_->status().steps) sound_.reset();
    } catch (const InvalidInput& error) {
      sound_.reset();
      notice(fmt::format("{}. Should the run diverge, it goes back no further than where it resumes", error.what()));
    }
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
  if (!continued_) optimizer.consolidate();
  group.together([&] {
    if (!folder_) return;
    if (!continued_) return folder_->begin_afresh(config, checkpoint_of(model, optimizer, {}));
    folder_->begin_after(config, *continued_, sound_ ? &*sound_ : nullptr, [this](const auto& text) { notice(text); });
  });
  continued_.reset();
  has_begun_ = true;
}

void TrainingRun::write(const std::string& name, const std::string& content) const {
  if (folder_ && has_begun_) folder_->write(name, content);
}

Checkpoint TrainingRun::checkpoint_of(const Module& model, const Optimizer& optimizer, const Bookmark& bookmark) const {
  Checkpoint checkpoint(model, &optimizer, bookmark, true);
  checkpoint.metadata.insert(metadata.begin(), metadata.end());
  checkpoint.tensors.insert(tensors.begin(), tensors.end());
  if (card) checkpoint.metadata[ModelCard::kKey] = card->json();
  if (card && card->graph) checkpoint.metadata[ModelCard::kGraphKey] = *card->graph;
  return checkpoint;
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
    folder_->save(checkpoint_of(model, optimizer, progress.bookmark), progress);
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
  if (sound_) options.restore_sound_state = [&] { return sound_->restore(model, optimizer); };
  TrainCallbacks all = with_saving(callbacks, model, optimizer);
  bool has_moved = false;
  std::optional<Progress::Best> best;
  add_to(all.on_epoch, [&](const Progress& progress) {
    has_moved = true;
    const Evaluation& validation = progress.validation;
    if (validation.images > 0 && (!best || validation.score() > best->score))
      best = {validation.score(), progress.status.steps};
  });
  add_to(all.on_checkpoint, [this](const Progress& progress) {
    if (progress.sound_step) sound_.reset();
  });
  std::optional<StopSignals> signals;
  if (options_.stops_on_signals) signals.emplace();
  try {
    Progress end = loop(options, all);
    if (!has_moved) notice("The run is finished, so nothing is changed. More epochs or steps would take it further");
    if (folder_) folder_->finish();
    end.best = folder_ ? folder_->best() : best;
    folder_.reset();
    return end;
  } catch (const std::exception&) {
    if (const std::unique_ptr<RunFolder> folder = std::move(folder_)) notice(folder->finish_saving());
    throw;
  }
}

void TrainingRun::describe(const Dataset& data, TrainOptions& options) {
  const std::optional<ModelCard>& before = continued_card_;
  if (before && config.empty()) {
    const ImageFormat now = data.train.format();
    require(now.resizing == before->format.resizing && now.range == before->format.range,
            "{}: its run framed or scaled its images otherwise; load them with the `format` of its checkpoint's card",
            options_.folder.string());
    require(before->record || !data.is_split_by_groups,
            R"({}: its run held out single images, and not subjects; load them with .group_column = "none")",
            options_.folder.string());
  }
  if (options.statistics.mean.empty()) options.statistics = measure_pixels(data.train);
  // The run knows all of a card but the model's name.
  if (!card) card.emplace();
  if (card->classes.empty()) {
    card->classes = data.classes;
    card->format = data.train.format();
    card->statistics = options.statistics;
    card->multi_label = data.train.is_multi_label();
  }
  Mirroring& mirroring = options.augmentation.mirroring;
  card->mirrors = before && mirroring == Mirroring::kAuto ? before->mirrors : should_mirror(data.train, mirroring);
  mirroring = card->mirrors ? Mirroring::kOn : Mirroring::kOff;
  card->record = std::make_shared<DataRecord>(data, (before ? before->record : card->record).get());
  tensors.merge(tensors_of(*card->record));
}

Progress TrainingRun::train(Module& model, Optimizer& optimizer, const Dataset& data, const LossFunction& loss,
                            const TrainOptions& options, const TrainCallbacks& callbacks) {
  TrainOptions measured = options;
  describe(data, measured);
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
