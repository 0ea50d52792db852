#pragma once

#include "mezzo/framework/run/model_card.h"
#include "mezzo/framework/train/trainer.h"

namespace mezzo {

class RunFolder;

struct TrainingRunOptions {
  // Gets last.safetensors, best.safetensors, metrics.jsonl and TensorBoard's events. Empty to save nothing.
  std::filesystem::path folder;
  // Go on from the folder's checkpoint. Without this, a folder that has one is refused.
  bool resume = true;
  // The ranks that train together. The first alone writes.
  Group group;
  // While it trains, SIGINT, SIGTERM, SIGHUP and SIGPIPE make the run save and throw Interrupted.
  bool stops_on_signals = true;
  Wording wording = Wording::kLibrary;
  // Hears where the run resumes, and what is saved when it fails.
  std::function<void(const std::string&)> on_notice;
};

// train(), with a folder that survives a kill at any moment:
//
//   TrainingRun run({.folder = "runs/first"});
//   run.train(model, optimizer, samples, held_out, loss, {.epochs = 10});
class TrainingRun {
 public:
  // Throws InvalidInput if another run has the folder. Nothing is written yet.
  explicit TrainingRun(TrainingRunOptions options);
  ~TrainingRun();
  TrainingRun(const TrainingRun&) = delete;
  TrainingRun& operator=(const TrainingRun&) = delete;

  // The checkpoint that begin() will restore; null for a run from its first step.
  const Checkpoint* continued() const { return continued_ ? &*continued_ : nullptr; }
  // Restores it, and starts to write. train() does this if you have not.
  void begin(Module& model, Optimizer& optimizer, const TrainOptions& options);

  // As mezzo::train(). However it ends, the last checkpoint is on the disk by then. A run trains once.
  Progress train(Module& model, Optimizer& optimizer, const Dataset& data, const LossFunction& loss,
                 const TrainOptions& options = {}, const TrainCallbacks& callbacks = {});
  Progress train(Module& model, Optimizer& optimizer, const Samples& training, const Samples& validation,
                 const LossFunction& loss, const TrainOptions& options = {}, const TrainCallbacks& callbacks = {});
  Progress train(Module& model, Optimizer& optimizer, BatchSource& training, BatchSource* validation,
                 const LossFunction& loss, const TrainOptions& options = {}, const TrainCallbacks& callbacks = {});

  // A file of your own in the folder, while the run trains. Only the first rank writes it.
  void write(const std::string& name, const std::string& content) const;

  // These go into every checkpoint.
  std::optional<ModelCard> card;
  std::map<std::string, std::string> metadata;
  std::map<std::string, StoredTensor> tensors;  // under names that start with "run/"
  // Your settings as text, for config.textproto. With one, it is for you to judge what may change on resuming; without,
  // the samples to a step and the seed may not.
  std::string config;

 private:
  using Loop = std::function<Progress(const TrainOptions&, const TrainCallbacks&)>;

  Progress run(Module& model, Optimizer& optimizer, TrainOptions options, const TrainCallbacks& callbacks,
               const Loop& loop);
  Checkpoint checkpoint_of(const Module& model, const Optimizer& optimizer, const Bookmark& bookmark) const;
  TrainCallbacks with_saving(TrainCallbacks callbacks, const Module& model, const Optimizer& optimizer) const;
  // Settles the card, and what the options leave to the data.
  void describe(const Dataset& data, TrainOptions& options);
  void notice(const std::string& text) const;

  TrainingRunOptions options_;
  std::unique_ptr<RunFolder> folder_;  // rank 0's alone
  std::optional<Checkpoint> continued_;
  std::optional<Checkpoint> sound_;  // from before `continued_`, until the run has a later one
  std::optional<ModelCard> continued_card_;
  std::optional<Bookmark> bookmark_;
  bool has_begun_ = false;
  bool has_trained_ = false;
};

}  // namespace mezzo
