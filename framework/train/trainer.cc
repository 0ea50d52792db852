#include "mezzo/framework/train/trainer.h"
#include <algorithm>
#include <chrono>
#include <cmath>
#include <limits>

#include "mezzo/framework/graph/captured_step.h"
#include "mezzo/framework/numerics/trial.h"
#include "mezzo/framework/optim/transaction.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/train/divergence.h"
#include "mezzo/framework/train/recovery.h"

namespace mezzo {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

int64_t steps_per_epoch(int64_t samples, const TrainOptions& options) {
  constexpr int64_t kMaxEpochs = 1'000'000'000;
  require(options.epochs >= 1 && options.epochs <= kMaxEpochs, "epochs must be 1 to {}, not {}", kMaxEpochs,
          options.epochs);
  require(options.batch_size >= 1 && options.accumulate >= 1 && options.max_steps >= 0 && options.numerics_every >= 0,
          "batch_size and accumulate must be 1 or more, and max_steps and numerics_every 0 or more");
  const int64_t steps = samples / options.batch_size / options.accumulate / options.group.size();
  const int64_t batches = options.accumulate * options.group.size();
  require(steps >= 1, "a step of {} batch{} of {} needs more than the {} training images; use a smaller batch size",
          batches, batches == 1 ? "" : "es", options.batch_size, samples);
  return steps;
}

int64_t total_steps(int64_t samples, const TrainOptions& options) {
  const int64_t steps = steps_per_epoch(samples, options) * options.epochs;
  return options.max_steps > 0 ? std::min(steps, options.max_steps) : steps;
}

std::vector<Fault> faults_of_this_rank(Module& model, const TrainOptions& options) {
  check_faults(model, options);
  std::vector<Fault> own = options.faults;
  std::erase_if(own, [&](const Fault& fault) { return fault.rank >= 0 && fault.rank != options.group.rank(); });
  return own;
}

int64_t samples_in(const BatchSource& source, const TrainOptions& options) {
  return source.batches_per_epoch() * options.batch_size * options.group.size();
}

struct Sources {
  int64_t samples;
  BatchSource& training;
  BatchSource* validation;
};

class Trainer {
 public:
  Trainer(Module& model, Optimizer& optimizer, const Sources& data, const LossFunction& loss,
          const TrainOptions& options, const TrainCallbacks& callbacks)
      : model_(model),
        optimizer_(optimizer),
        loss_(loss),
        loss_of_batch_(options.loss_of_batch
                           ? options.loss_of_batch
                           : [this](const Batch& batch) { return loss_(model_(batch.images), batch.labels); }),
        options_(options),
        callbacks_(callbacks),
        steps_per_epoch_(steps_per_epoch(data.samples, options)),
        faults_(model, faults_of_this_rank(model, options)),
        batches_(data.training),
        validation_(data.validation),
        at_start_(optimizer.status()),
        steps_before_run_(options.resume_from ? 0 : at_start_.steps),
        progress_{.status = at_start_,
                  .total_steps = total_steps(data.samples, options),
                  .bookmark = options.resume_from.value_or(Bookmark()),
                  .promoted = model.promotions()},
        recovery_({optimizer}, {batches_, [this](int64_t step) { return first_batch_of(step); }, options.accumulate},
                  loss_of_batch_, options.group),
        watch_(model, optimizer, progress_.bookmark, options.restore_sound_state) {
    recovery_.make_room = [this] { step_.release(); };
    require(loss || options.loss_of_batch, "train: it needs a loss function");
    require(!at_start_.halted, "this optimizer has halted; make a new one");
    require(options.checkpoint_every >= 0 && options.early_stop >= 0,
            "checkpoint_every and early_stop must be 0 or more");
    require(options.early_stop == 0 || validation_ != nullptr, "early_stop needs validation data");
    require(options.early_stop == 0 || options.validates_each_epoch, "early_stop needs each epoch to be validated");
    progress_.total_epochs = ceil_div(progress_.total_steps, steps_per_epoch_);
    progress_.epoch = ceil_div(done(), steps_per_epoch_);
    // Format version 2 could say otherwise after a promotion at the first step.
    if (done() == 0) progress_.bookmark.validated = true;
  }

  Progress run() {
    model_.train();
    // A new optimizer starts from the first draws, whatever the model has drawn before.
    if (!options_.resume_from) model_.store()->draws.seek(first_draw_of(at_start_.steps));
    // The host looks only between bursts, so the device holds the failed step's weights for it.
    optimizer_.pause_after(options_.blame_every_skip ? Overflow::kBackward : Overflow::kForward);
    update_status();
    while (!has_finished(done(), progress_.bookmark, progress_.total_steps, options_)) {
      try {
        if (progress_.status.steps == at_start_.steps && done() > 0) stop_if_diverged();
        finish_epoch();
      } catch (const MachineError&) {
        throw;
      } catch (const Error& error) {
        optimizer_.transaction().abandon();
        update_status();
        // It takes all ranks to save shards, and only these two errors reach them all.
        const bool can_save = !optimizer_.transaction().updates().shards().are_several() ||
                              dynamic_cast<const Interrupted*>(&error) != nullptr ||
                              dynamic_cast<const Diverged*>(&error) != nullptr;
        if (can_save && (progress_.status.steps > at_start_.steps || progress_.went_back)) offer_checkpoint();
        throw;
      }
      if (callbacks_.on_epoch) callbacks_.on_epoch(progress_);
      offer_checkpoint();
    }
    if (progress_.validation.images == 0) validate();  // the run had already ended
    progress_.stopped_early = done() < progress_.total_steps;
    return progress_;
  }

 private:
  int64_t done() const { return progress_.status.steps - steps_before_run_; }

  void finish_epoch() {
    Bookmark& bookmark = progress_.bookmark;
    if (bookmark.validated && done() % steps_per_epoch_ == 0) {
      ++progress_.epoch;
      bookmark.updates_before_epoch = progress_.status.updates();
      bookmark.loss_before_epoch = progress_.status.loss_total;
    }
    const int64_t end = std::min(progress_.epoch * steps_per_epoch_, progress_.total_steps);
    while (done() < end) {
      stop_if_asked();
      const StepStatus before = progress_.status;
      const bool was_validated = bookmark.validated;
      run_burst(options_.group.smallest(prepare_burst(end)));
      account_for_burst(before);
      // A step that healed is taken back.
      if (progress_.status.steps == before.steps) {
        bookmark.validated = was_validated;
        continue;
      }
      if (callbacks_.on_progress) callbacks_.on_progress(progress_);
      if (options_.checkpoint_every > 0 && done() % options_.checkpoint_every == 0 && done() < end) offer_checkpoint();
    }
    const std::optional<Blame> blame =
        options_.validates_each_epoch || done() == progress_.total_steps ? validate() : std::nullopt;
    bookmark.validated = true;
    if (progress_.validation.images > 0 && done() % steps_per_epoch_ == 0) {
      const bool gains = progress_.validation.score() > bookmark.best_score;
      if (gains) bookmark.best_score = progress_.validation.score();
      bookmark.epochs_without_gain = gains ? 0 : bookmark.epochs_without_gain + 1;
    }
    if (has_finished(done(), bookmark, progress_.total_steps, options_)) judge_last_weights(blame);
  }

  // No step follows that would show what the last update did, but validation does.
  void judge_last_weights(const std::optional<Blame>& blame) {
    stop_if_diverged(true);
    if (progress_.status.updates() == 0) return;
    const double limit = loss_limit(progress_.status);
    const bool is_broken = blame && blame->cause != Cause::kBadInput && blame->cause != Cause::kInjected;
    // Running statistics that lag can raise the validation's loss as far, so training batches have to agree.
    const bool is_high = !is_broken && progress_.validation.loss > limit && is_high_on_last_batches(limit);
    if (!is_broken && !is_high) return;
    watch_.note_failed_weights();
    diverge(is_broken ? fmt::format("with a model whose outputs are not finite from {} on",
                                    layer_and_op(blame->layer, blame->op))
                      : fmt::format("with a loss that began at {:.3g}, and is {:.3g} in validation",
                                    progress_.status.first_loss, progress_.validation.loss));
  }

  // A batch may hold an outlier, but a ruined model fails on all of them. After many high losses it must show that it
  // has learned, because one that puts out a constant is also back where it began.
  bool is_high_on_last_batches(double limit) {
    constexpr int64_t kBatches = 8;
    bool is_high = true;
    for (int64_t step = done() - 1; is_high && step >= std::max<int64_t>(done() - kBatches, 0); --step) {
      const BatchLoss loss = loss_of(batches_, first_batch_of(step));
      is_high = beside_graph([&] {
        StepModels models = StepModels::of(model_, "train");
        const Trial trial(models, false);
        const NoGrad no_grad;
        return !(loss().item() <= limit);
      });
    }
    return options_.group.smallest(is_high ? 1 : 0) == 1;
  }

  void offer_checkpoint() {
    progress_.went_back ? optimizer_.consolidate() : watch_.offer_state(progress_.bookmark);
    progress_.sound_step = watch_.sound_step();
    if (callbacks_.on_checkpoint) callbacks_.on_checkpoint(progress_);
  }

  void stop_if_asked() const {
    const bool asked = callbacks_.should_stop && callbacks_.should_stop();
    if (options_.group.smallest(asked ? 0 : 1) == 0) fail<Interrupted>("interrupted after step {}", done());
  }

  void update_status() {
    const int64_t steps_before = progress_.status.steps;
    const StepStatus& status = progress_.status = optimizer_.status();
    Bookmark& bookmark = progress_.bookmark;
    if (status.steps > steps_before) bookmark.validated = false;
    const int64_t updates = status.updates() - bookmark.updates_before_epoch;
    progress_.loss = updates > 0 ? (status.loss_total - bookmark.loss_before_epoch) / static_cast<double>(updates)
                                 : std::numeric_limits<double>::quiet_NaN();
  }

  double images_per_step() const {
    return static_cast<double>(options_.batch_size * options_.accumulate * options_.group.size());
  }

  // Of a step that counts from 0.
  int64_t first_batch_of(int64_t step) const {
    return step / steps_per_epoch_ * batches_.batches_per_epoch() + step % steps_per_epoch_ * options_.accumulate;
  }

  BatchLoss loss_of(BatchSource& loader, int64_t index) {
    loader.seek(index);
    return [this, batch = loader.next()] { return loss_of_batch_(batch); };
  }

  void take_step() {
    const LossScope sites(model_);
    for (int64_t i = 0; i < options_.accumulate; ++i) {
      const Batch batch = batches_.next();
      const Tensor loss = loss_of_batch_(batch);
      const Tensor weight = options_.batch_weight ? options_.batch_weight(batch.labels) : Tensor();
      i + 1 < options_.accumulate ? optimizer_.accumulate(loss, weight) : optimizer_.backward(loss, weight);
    }
    optimizer_.step();
  }

  // Work outside the graph needs memory of its own. If there is none, the graph gives way and is recorded again.
  template <class Work>
  std::invoke_result_t<Work> beside_graph(Work work) {
    try {
      return work();
    } catch (const OutOfMemory&) {
      step_.release();
      return work();
    }
  }

  // Returns how many steps can run before the host has to act: at most about a tenth of a second's.
  int64_t prepare_burst(int64_t end) {
    const int64_t step = done() + 1;
    faults_.set_step(step);
    int64_t limit = std::min(end - done(), faults_.steps_alike(step));
    limit = std::min(limit, Recovery::kStepsBetweenLooks - done() % Recovery::kStepsBetweenLooks);
    if (const int64_t every = options_.checkpoint_every; every > 0) limit = std::min(limit, every - done() % every);
    if (const int64_t every = options_.numerics_every; every > 0 && callbacks_.on_numerics) {
      limit = std::min(limit, every - step % every);
      if (step % every == 0) {
        const BatchLoss loss = loss_of(batches_, first_batch_of(done()));
        callbacks_.on_numerics(
            step, beside_graph([&] { return measure_numerics(model_, loss, progress_.status.loss_scale); }));
      }
    }
    look_for_underflow();
    batches_.seek(first_batch_of(done()));
    if (watch_.awaits_step() || progress_.status.skips_in_a_row > 0 ||
        progress_.status.updates() == at_start_.updates())
      return 1;
    return std::clamp<int64_t>(std::llround(0.1 * progress_.images_per_second / images_per_step()), 1, limit);
  }

  void look_for_underflow() {
    const StepStatus& status = progress_.status;
    const bool is_early = status.updates() <= 1 && !has_looked_ &&
                          (options_.checks_first_batch || status.faint_parameters > 0 ||
                           progress_.total_steps >= Recovery::kStepsBetweenLooks);
    if (options_.on_overflow != OnOverflow::kPromote || (!is_early && !is_due_for_look(done(), status))) return;
    const std::optional<std::vector<Promotion>> promoted = recovery_.cure_underflow(done());
    has_looked_ = promoted || status.updates() > 0;
    if (promoted) announce({*promoted, true});
  }

  void run_burst(int64_t count) {
    if (progress_.status.steps - at_start_.steps <= 2) timed_images_ = timed_seconds_ = 0;
    const Clock::time_point start = Clock::now();
    for (int64_t i = 0; i < count; ++i) step_(batches_.form_of_next(options_.accumulate));
    update_status();

    timed_images_ += static_cast<double>(count) * images_per_step();
    timed_seconds_ += seconds_since(start);
    progress_.images_per_second = timed_images_ / timed_seconds_;
    progress_.seconds = seconds_since(started_);
    progress_.seconds_left =
        static_cast<double>(progress_.total_steps - done()) * images_per_step() / progress_.images_per_second;
  }

  void stop_if_diverged(bool is_last = false) {
    const StepStatus& status = progress_.status;
    is_last = is_last || done() == progress_.total_steps;
    if (is_last && watch_.is_high() &&
        !is_high_on_last_batches(loss_limit(status) / (status.high_updates > kOutliers ? 2 * kBlowUpFactor : 1)))
      progress_.bookmark.blown_up = false, watch_.note_sound_weights();
    const std::string evidence = watch_.evidence(status, done(), is_last);
    if (!evidence.empty()) diverge(evidence);
  }

  [[noreturn]] void diverge(const std::string& evidence) {
    const StepStatus status = progress_.status;
    const int64_t step = done();
    const bool was_skipped = status.skips_in_a_row > 0;
    const std::optional<Blame> blame = was_skipped ? recovery_.blame(step - 1) : std::nullopt;
    std::string advice = blame ? blame->message(options_.wording) : "";
    int64_t kept = std::max<int64_t>(step - status.skips_in_a_row, 0);
    if (watch_.has_blown_up()) {
      progress_.went_back = true;
      const Bookmark bookmark = progress_.bookmark = watch_.go_back();
      update_status();
      progress_.bookmark = bookmark;
      progress_.promoted = recovery_.promotions();
      progress_.validation = {};
      kept = done();
    }
    if (advice.empty() && was_skipped && !progress_.went_back)
      advice = "The batch was finite when it ran again op by op. Try a smaller loss scale.";
    if (advice.empty())
      advice = options_.wording == Wording::kCommandLine ? "Lower --lr." : "Lower the optimizer's lr.";
    fail<Diverged>("training diverged at step {}, {}; the weights are those of step {}. {}", step, evidence, kept,
                   advice);
  }

  void announce(const Healing& healing) {
    if (healing.promoted.empty()) return;
    progress_.promoted = recovery_.promotions();
    if (callbacks_.on_healing) callbacks_.on_healing(healing);
  }

  void account_for_burst(const StepStatus& before) {
    const bool heals = options_.on_overflow == OnOverflow::kPromote;
    const StepStatus& status = progress_.status;
    const bool paused = status.paused;
    const Healing healing{paused && heals ? recovery_.cure_overflow(done() - 1) : std::vector<Promotion>()};
    if (!healing.promoted.empty()) update_status();

    Skips skips{status.skipped_steps - before.skipped_steps, status.last_skipped_step - steps_before_run_,
                status.loss_scale};
    if (paused && healing.promoted.empty()) {
      // The first of a streak stands for the rest.
      const bool repeats = before.skips_in_a_row > 0 && before.overflow == status.overflow && latest_blame_ &&
                           !options_.blame_every_skip;
      if (!repeats) skips.blame = latest_blame_ = recovery_.blame(done() - 1);
    } else {
      latest_blame_.reset();
    }
    watch_.note_burst(before, status, latest_blame_);
    progress_.bookmark.blown_up = watch_.is_high();
    stop_if_diverged();
    if (paused) optimizer_.resume();
    if (skips.count > 0 && callbacks_.on_skips) callbacks_.on_skips(skips);
    announce(healing);
  }

  // Returns the blame for a loss that is not finite.
  std::optional<Blame> validate() {
    if (validation_ == nullptr) return std::nullopt;
    std::optional<AveragedWeights> averaged;
    if (options_.validates_average) averaged.emplace(optimizer_);
    const LossFunction stoppable = [&](const Tensor& outputs, const Tensor& labels) {
      if (options_.group.size() == 1) stop_if_asked();  // ranks differ in their number of batches
      return loss_(outputs, labels);
    };
    progress_.validation = beside_graph([&] {
      return options_.loss_of_batch ? evaluate(model_, *validation_, loss_of_batch_, options_.group)
                                    : evaluate(model_, *validation_, stoppable, options_.group, {}, options_.answering);
    });
    progress_.seconds = seconds_since(started_);
    std::optional<Blame> blame;
    if (const auto batch = progress_.validation.first_bad_batch) {
      const EvaluationMode mode(model_);
      const BatchLoss loss = loss_of(*validation_, *batch);
      StepModels models = StepModels::of(model_, "train");
      blame = beside_graph([&] { return find_blame(models, loss, 1); });
      if (blame) name_sample(*blame, models, loss_of_batch_, *validation_, *batch);
    }
    blame = share_blame(options_.group, blame);
    if (blame && callbacks_.on_validation_overflow) callbacks_.on_validation_overflow(*blame);
    return blame;
  }

  Clock::time_point started_ = Clock::now();
  Module& model_;
  Optimizer& optimizer_;
  const LossFunction& loss_;
  LossOfBatch loss_of_batch_;
  const TrainOptions& options_;
  const TrainCallbacks& callbacks_;
  int64_t steps_per_epoch_;
  FaultInjector faults_;
  BatchSource& batches_;
  BatchSource* validation_;
  StepStatus at_start_;
  int64_t steps_before_run_;
  Progress progress_;
  Recovery recovery_;
  DivergenceWatch watch_;
  std::optional<Blame> latest_blame_;
  CapturedStep step_{model_.device(), [this] { take_step(); }};
  bool has_looked_ = at_start_.updates() > 0;
  double timed_images_ = 0;
  double timed_seconds_ = 0;
};

void require_same_data(const Dataset& data, const Group& group) {
  if (group.size() == 1) return;
  const auto digest = [](const auto& numbers) {
    uint64_t bits = 0;
    for (const auto number : numbers) bits = random_bits(bits, number);
    return bits >> 32;
  };
  group.require_alike(fmt::format("the classes {}", fmt::join(data.classes, ", ")));
  for (const auto& [name, images] : {std::pair{"training", &data.train}, {"validation", &data.validation}}) {
    group.require_alike(fmt::format("{} {} images of {}x{}, with content {:08x} and labels {:08x}", images->size(),
                                    name, images->width, images->height, digest(images->fingerprints),
                                    digest(images->labels)));
  }
}

Progress run_trainer(Module& model, Optimizer& optimizer, const Sources& data, const LossFunction& loss,
                     const TrainOptions& options, const TrainCallbacks& callbacks) {
  whole_state_of(model, "train");
  const std::string plan =
      fmt::format("{} samples, {} steps of {} batches of {}, seed {}", data.samples, total_steps(data.samples, options),
                  options.accumulate, options.batch_size, options.seed);
  options.group.require_alike(plan);
  optimizer.distribute(options.group);
  // A loop that the caller runs afterwards must not find the optimizer pausing.
  try {
    Progress end = Trainer(model, optimizer, data, loss, options, callbacks).run();
    optimizer.pause_after(Overflow::kNone);
    return end;
  } catch (...) {
    optimizer.pause_after(Overflow::kNone);
    throw;
  }
}

}  // namespace

void check_faults(Module& model, const TrainOptions& options) {
  for (const Fault& fault : options.faults) {
    model.layer(fault.layer);
    require(fault.rank < options.group.size(), "a fault is for rank {}, and the last is {}", fault.rank,
            options.group.size() - 1);
  }
}

bool has_finished(int64_t steps, const Bookmark& bookmark, int64_t planned_steps, const TrainOptions& options) {
  const bool has_stalled = options.early_stop > 0 && bookmark.epochs_without_gain >= options.early_stop;
  return bookmark.validated && (steps >= planned_steps || has_stalled);
}

int64_t planned_steps(const Dataset& data, const TrainOptions& options) {
  return total_steps(data.train.size(), options);
}
int64_t planned_steps(const Samples& training, const TrainOptions& options) {
  return total_steps(training.count, options);
}

Progress train(Module& model, Optimizer& optimizer, const Dataset& data, const LossFunction& loss,
               const TrainOptions& options, const TrainCallbacks& callbacks) {
  planned_steps(data, options);  // refuses bad options before the data moves
  require_same_data(data, options.group);
  const PixelStatistics statistics = options.statistics.mean.empty() ? measure_pixels(data.train) : options.statistics;
  Loader batches(data.train, model.device(),
                 {options.batch_size,
                  true,
                  options.augment,
                  options.seed,
                  statistics,
                  options.min_crop_area,
                  true,
                  options.group.shard(),
                  options.augmentation,
                  std::ssize(data.classes),
                  {},
                  options.balances_classes});
  Loader held_out(
      data.validation, model.device(),
      {.batch_size = options.batch_size, .shuffle = false, .statistics = statistics, .shard = options.group.shard()});
  return run_trainer(model, optimizer, {data.train.size(), batches, &held_out}, loss, options, callbacks);
}

Progress train(Module& model, Optimizer& optimizer, const Samples& training, const Samples& validation,
               const LossFunction& loss, const TrainOptions& options, const TrainCallbacks& callbacks) {
  SampleLoader batches(training, model.device(), {options.batch_size, true, options.seed, options.group.shard()});
  std::optional<SampleLoader> held_out;
  if (validation.count > 0)
    held_out.emplace(validation, model.device(),
                     SampleLoaderOptions{options.batch_size, false, 0, options.group.shard()});
  return run_trainer(model, optimizer, {training.count, batches, held_out ? &*held_out : nullptr}, loss, options,
                     callbacks);
}

int64_t planned_steps(const BatchSource& training, const TrainOptions& options) {
  return total_steps(samples_in(training, options), options);
}

Progress train(Module& model, Optimizer& optimizer, BatchSource& training, BatchSource* validation,
               const LossFunction& loss, const TrainOptions& options, const TrainCallbacks& callbacks) {
  return run_trainer(model, optimizer, {samples_in(training, options), training, validation}, loss, options, callbacks);
}

}  // namespace mezzo
