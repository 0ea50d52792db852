#pragma once

#include <future>

#include "mezzo/tools/cli/metrics_log.h"
#include "mezzo/tools/cli/run_config.pb.h"

namespace mezzo {

// The folder of --out: config.textproto, last.safetensors, best.safetensors and the metrics.
class RunFolder {
 public:
  // Refuses a folder in which a run is going on, or, without `resume`, has gone on. Nothing is written until begin().
  RunFolder(std::filesystem::path path, bool resume);

  // Nothing, if the run has saved none.
  std::optional<Checkpoint> last_checkpoint() const;

  // `continued` is null for a run from its first step.
  void begin(const config::Run& run, const Checkpoint* continued);
  // It also throws the failure of a checkpoint that was being written.
  void note_progress(const Progress& progress);
  void note_epoch(const Progress& progress) { metrics_->note_epoch(progress); }

  // Writes in the background, while training goes on.
  void save(Checkpoint checkpoint, const Progress& progress);
  // Waits for that, and returns a sentence on what is saved.
  std::string finish_saving();

 private:
  void claim();

  std::filesystem::path path_;
  bool resume_;
  std::optional<File> lock_;
  std::optional<MetricsLog> metrics_;
  double best_top1_ = -1;
  int64_t saved_step_ = 0;
  std::future<int64_t> saving_;  // gives its step
};

}  // namespace mezzo
