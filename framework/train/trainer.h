#pragma once

#include "mezzo/framework/data/samples.h"
#include "mezzo/framework/io/checkpoint.h"
#include "mezzo/framework/numerics/report.h"
#include "mezzo/framework/optim/optimizer.h"
#include "mezzo/framework/train/evaluate.h"
#include "mezzo/framework/train/healing.h"

namespace mezzo {

// What a run does about an overflow that no loss scale cures.
enum class OnOverflow : uint8_t {
  kPromote,  // it widens the fewest sites that cure it, and takes the batch again; likewise for an underflow
  kSkip,
};

struct TrainOptions {
  int64_t epochs = 1;
  int64_t max_steps = 0;  // 0 for no limit
  int64_t batch_size = 128;
  int64_t accumulate = 1;  // batches to a step
  bool augment = true;
  uint64_t seed = 0;
  // Also find the blame for gradient overflows, which a dynamic scale causes on purpose now and then.
  bool blame_every_skip = false;
  // Measure the numerics of every so many steps' first batch; 0 for never.
  int64_t numerics_every = 0;
  std::vector<Fault> faults;
  // As for a Loader.
  PixelStatistics statistics;
  float min_crop_area = LoaderOptions().min_crop_area;
  // Also call on_checkpoint every so many steps; 0 for never.
  int64_t checkpoint_every = 0;
  // From Checkpoint::restore(). The optimizer's steps then count as this run's own.
  std::optional<Bookmark> resume_from;
  // The ranks that train together, each on batches of `batch_size`. All get the same callbacks at the same steps.
  Group group;
  OnOverflow on_overflow = OnOverflow::kPromote;
  // Each batch's weight in its step, from its labels; see Optimizer::backward().
  std::function<Tensor(const Tensor& labels)> batch_weight;
  // Of the advice in what train() throws.
  Wording wording = Wording::kLibrary;
  // As for a Loader. With mixing, the loss gets each class's share in place of labels.
  Augmentation augmentation;
  // Stop after this many epochs in a row whose validation is no better than the best; 0 for never.
  int64_t early_stop = 0;
  // Validate the optimizer's moving average of the weights.
  bool validates_average = false;
  // Otherwise only the last one is validated.
  bool validates_each_epoch = true;
  // As for evaluate(), in validation.
  Answering answering;
  // For a resumed run: puts back an earlier state that is known to be sound, should the run diverge before it has
  // found another. A TrainingRun sets it.
  std::function<Bookmark()> restore_sound_state;
  // As for a Loader.
  bool balances_classes = false;
  // For batches of named tensors, or several models: it runs them and gives the loss. The LossFunction may then be
  // empty.
  LossOfBatch loss_of_batch;
  // Hold the first batch against FP32, to heal what FP16 would flush. That takes the time of some steps. A run of 2,000
  // steps or more does so anyway.
  bool checks_first_batch = true;
};

struct Progress {
  StepStatus status;
  int64_t total_steps = 0;
  int64_t epoch = 0;  // from 1
  int64_t total_epochs = 0;
  // The mean over this epoch's steps that were not skipped; NaN while there is none.
  double loss = 0;
  // Over the steps alone, without the first two, which choose kernels and record the graph.
  double images_per_second = 0;
  double seconds = 0;
  double seconds_left = 0;
  // The latest; it has no images before the first.
  Evaluation validation;
  Bookmark bookmark;
  // All of the step's models', also from before this run.
  std::vector<Promotion> promoted;
  bool stopped_early = false;

  // The optimizer's steps at the latest checkpoint that later steps have shown to be sound, or at the start. Nothing
  // while that is the state of `restore_sound_state`.
  std::optional<int64_t> sound_step;
  bool went_back = false;  // to that state, after diverging

  // At the end of a TrainingRun: the validation with the highest Evaluation::score(), which best.safetensors holds.
  struct Best {
    double score;
    int64_t step;
  };
  std::optional<Best> best;
};

struct TrainCallbacks {
  std::function<void(const Progress&)> on_progress;  // about ten times a second
  std::function<void(const Progress&)> on_epoch;     // after validation, and after a last epoch that is cut short
  std::function<void(const Skips&)> on_skips;
  std::function<void(const Blame&)> on_validation_overflow;
  std::function<void(int64_t step, const NumericsReport&)> on_numerics;
  // The time to save: after on_epoch, every `checkpoint_every` steps, and before train() throws for a stop, a
  // divergence or a file that cannot be read.
  std::function<void(const Progress&)> on_checkpoint;
  // Asked about ten times a second. If it says yes, train() throws Interrupted.
  std::function<bool()> should_stop;
  std::function<void(const Healing&)> on_healing;
};

// Throws InvalidInput, as train() would, for a fault on a layer or rank that is not there.
void check_faults(Module& model, const TrainOptions& options);

// Whether a run that is resumed after that many of its steps has nothing left to do.
bool has_finished(int64_t steps, const Bookmark& bookmark, int64_t planned_steps, const TrainOptions& options);

// How many steps train() will attempt, for the schedule.
int64_t planned_steps(const Dataset& data, const TrainOptions& options);

// Trains on the model's device, with the step captured. If the run diverges, this throws
// Diverged with the blame, and the model and optimizer hold a state from before the loss blew up.
Progress train(Module& model, Optimizer& optimizer, const Dataset& data, const LossFunction& loss,
               const TrainOptions& options = {}, const TrainCallbacks& callbacks = {});

// The same on data of your own. `validation` may be empty. The options for images are not used.
int64_t planned_steps(const Samples& training, const TrainOptions& options);
Progress train(Module& model, Optimizer& optimizer, const Samples& training, const Samples& validation,
               const LossFunction& loss, const TrainOptions& options = {}, const TrainCallbacks& callbacks = {});

// The same on any source of batches, whose size `batch_size` must state. `validation` may be null.
Progress train(Module& model, Optimizer& optimizer, BatchSource& training, BatchSource* validation,
               const LossFunction& loss, const TrainOptions& options = {}, const TrainCallbacks& callbacks = {});
int64_t planned_steps(const BatchSource& training, const TrainOptions& options);

}  // namespace mezzo
