#pragma once

#include "mezzo/framework/optim/optimizer.h"
#include "mezzo/framework/train/evaluate.h"

namespace mezzo {

struct TrainOptions {
  int64_t epochs = 1;
  int64_t max_steps = 0;  // 0 for no limit
  int64_t batch_size = 128;
  int64_t accumulate = 1;  // batches to a step
  bool augment = true;
  uint64_t seed = 0;
};

struct Progress {
  StepStatus status;
  int64_t total_steps = 0;
  int64_t epoch = 0;  // from 1
  int64_t total_epochs = 0;
  // The mean over this epoch's steps that were not skipped; NaN while there is none.
  double loss = 0;
  // Over the steps alone, without the first, which chooses kernels.
  double images_per_second = 0;
  double seconds = 0;
  double seconds_left = 0;
  // The latest; it has no images before the first epoch ends.
  Evaluation validation;
};

struct TrainCallbacks {
  std::function<void(const Progress&)> on_progress;  // about ten times a second
  std::function<void(const Progress&)> on_epoch;     // after validation, and after a last epoch that is cut short
};

// How many steps train() will attempt, for the schedule.
int64_t planned_steps(const Dataset& data, const TrainOptions& options);

// Trains on the model's device, with the step captured. Throws Diverged if the loss scaler gives up.
Progress train(Module& model, Optimizer& optimizer, const Dataset& data, const LossFunction& loss,
               const TrainOptions& options = {}, const TrainCallbacks& callbacks = {});

}  // namespace mezzo
