#include "mezzo/framework/train/trainer.h"
#include <algorithm>
#include <chrono>
#include <cmath>
#include <limits>

#include "mezzo/framework/runtime/captured_step.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

int64_t steps_per_epoch(const Dataset& data, const TrainOptions& options) {
  constexpr int64_t kMaxEpochs = 1'000'000'000;
  require(options.epochs >= 1 && options.epochs <= kMaxEpochs, "epochs must be 1 to {}, not {}", kMaxEpochs,
          options.epochs);
  require(options.batch_size >= 1 && options.accumulate >= 1 && options.max_steps >= 0,
          "batch_size and accumulate must be 1 or more, and max_steps 0 or more");
  const int64_t steps = data.train.size() / options.batch_size / options.accumulate;
  require(steps >= 1, "a step of {} batch{} of {} needs more than the {} training images; use a smaller batch size",
          options.accumulate, options.accumulate == 1 ? "" : "es", options.batch_size, data.train.size());
  return steps;
}

class Trainer {
 public:
  Trainer(Module& model, Optimizer& optimizer, const Dataset& data, const LossFunction& loss,
          const TrainOptions& options)
      : model_(model),
        optimizer_(optimizer),
        loss_(loss),
        options_(options),
        steps_per_epoch_(steps_per_epoch(data, options)),
        statistics_(measure_pixels(data.train)),
        batches_(data.train, model.device(), {options.batch_size, true, options.augment, options.seed, statistics_}),
        validation_(data.validation, model.device(),
                    {.batch_size = options.batch_size, .shuffle = false, .statistics = statistics_}),
        progress_{.status = optimizer.status(), .total_steps = planned_steps(data, options)} {
    progress_.total_epochs = ceil_div(progress_.total_steps, steps_per_epoch_);
  }

  Progress run(const TrainCallbacks& callbacks) {
    model_.train();
    CapturedStep step(model_.device(), [this] { take_step(); });
    const int64_t updates_before = progress_.status.updates();
    while (done_ < progress_.total_steps) {
      batches_.seek(progress_.epoch++ * batches_.batches_per_epoch());
      const StepStatus start = progress_.status;
      const int64_t end = std::min(done_ + steps_per_epoch_, progress_.total_steps);
      while (done_ < end) {
        run_burst(step, end, start);
        if (callbacks.on_progress) callbacks.on_progress(progress_);
      }
      // A run can end before the scaler's patience does.
      if (done_ == progress_.total_steps && progress_.status.updates() == updates_before &&
          progress_.status.overflow == Overflow::kForward) {
        give_up();
      }
      progress_.validation = evaluate(model_, validation_, loss_);
      progress_.seconds = seconds_since(started_);
      if (callbacks.on_epoch) callbacks.on_epoch(progress_);
    }
    return progress_;
  }

 private:
  void take_step() {
    for (int64_t i = 0; i < options_.accumulate; ++i) {
      const Batch batch = batches_.next();
      optimizer_.backward(loss_(model_(batch.images), batch.labels));
    }
    optimizer_.step();
  }

  // The host waits for the device only between bursts of about a tenth of a second.
  void run_burst(CapturedStep& step, int64_t end, const StepStatus& epoch_start) {
    const double images_per_step = static_cast<double>(options_.batch_size * options_.accumulate);
    const int64_t count =
        std::clamp<int64_t>(std::llround(0.1 * progress_.images_per_second / images_per_step), 1, end - done_);
    const Clock::time_point start = Clock::now();
    for (int64_t i = 0; i < count; ++i) step();
    const StepStatus& status = progress_.status = optimizer_.status();
    if (status.halted) give_up();

    // The first two steps choose kernels and record the graph, so they count only until there is a better figure.
    if (done_ <= 2) timed_images_ = timed_seconds_ = 0;
    done_ += count;
    timed_images_ += static_cast<double>(count) * images_per_step;
    timed_seconds_ += seconds_since(start);
    progress_.images_per_second = timed_images_ / timed_seconds_;
    progress_.seconds = seconds_since(started_);
    progress_.seconds_left =
        static_cast<double>(progress_.total_steps - done_) * images_per_step / progress_.images_per_second;
    const int64_t updates = status.updates() - epoch_start.updates();
    progress_.loss = updates > 0 ? (status.loss_total - epoch_start.loss_total) / static_cast<double>(updates)
                                 : std::numeric_limits<double>::quiet_NaN();
  }

  [[noreturn]] void give_up() const {
    fail<Diverged>("training diverged at step {}: the {} pass is not finite at loss scale {}", progress_.status.steps,
                   progress_.status.overflow == Overflow::kForward ? "forward" : "backward",
                   progress_.status.loss_scale);
  }

  Clock::time_point started_ = Clock::now();
  Module& model_;
  Optimizer& optimizer_;
  const LossFunction& loss_;
  TrainOptions options_;
  int64_t steps_per_epoch_;
  PixelStatistics statistics_;
  Loader batches_;
  Loader validation_;
  Progress progress_;
  int64_t done_ = 0;
  double timed_images_ = 0;
  double timed_seconds_ = 0;
};

}  // namespace

int64_t planned_steps(const Dataset& data, const TrainOptions& options) {
  const int64_t steps = steps_per_epoch(data, options) * options.epochs;
  return options.max_steps > 0 ? std::min(steps, options.max_steps) : steps;
}

Progress train(Module& model, Optimizer& optimizer, const Dataset& data, const LossFunction& loss,
               const TrainOptions& options, const TrainCallbacks& callbacks) {
  return Trainer(model, optimizer, data, loss, options).run(callbacks);
}

}  // namespace mezzo
