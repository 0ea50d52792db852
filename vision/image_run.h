#pragma once

#include "mezzo/framework/run/training_run.h"
#include "mezzo/vision/run_config.h"

namespace mezzo {

struct ImageRunOptions {
  // Go on from the checkpoint in the config's `out`, if there is one.
  bool resume = false;
  Group group;
  // As in TrainOptions and TrainingRunOptions.
  bool blame_every_skip = false;
  bool stops_on_signals = true;
  Wording wording = Wording::kLibrary;
  std::function<void(const std::string&)> on_notice;
};

// What `mezzo train` does, for any model in the registry:
//
//   ImageRun(RunConfig::parse(R"(data: "flowers" out: "runs/flowers")")).train();
class ImageRun {
 public:
  // Reads the data, builds the model, and restores the checkpoint. Throws InvalidInput before anything is written.
  explicit ImageRun(const RunConfig& config, const ImageRunOptions& options = {});
  ~ImageRun();
  ImageRun(const ImageRun&) = delete;
  ImageRun& operator=(const ImageRun&) = delete;

  Progress train(const TrainCallbacks& callbacks = {});
  // As TrainingRun::write().
  void write(const std::string& name, const std::string& content) const;

  // With all that the data and the checkpoint have settled.
  RunConfig config() const;
  const Dataset& data() const;
  Module& model() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace mezzo
