#pragma once

#include <future>

#include "mezzo/framework/run/metrics_log.h"

namespace mezzo {

// Where a run keeps config.textproto, last.safetensors, best.safetensors and its metrics.
class RunFolder {
 public:
  // Refuses a folder in which a run is going on, or, without `resume`, has gone on. Nothing is written until begin().
  RunFolder(std::filesystem::path path, bool resume, Wording wording = Wording::kLibrary);

  // Nothing, if the run has saved none.
  std::optional<Checkpoint> last_checkpoint() const;

  // `continued` is null for a run from its first step.
  void begin(const std::string& config, const Checkpoint* continued,
             const std::function<void(const std::string&)>& notice);
  void write(const std::string& name, const std::string& content) const;
  // It also throws the failure of a checkpoint that was being written.
  void note_progress(const Progress& progress);
  void note_healing(const Healing& healing) const { metrics_->note_healing(healing); }
  void note_epoch(const Progress& progress) { metrics_->note_epoch(progress); }

  // Writes in the background, while training goes on.
  void save(Checkpoint checkpoint, const Progress& progress);
  // Waits for that, and returns a sentence on what is saved.
  std::string finish_saving();

 private:
  void claim();
  void write_within(const std::function<void(const std::filesystem::path&)>& work) const;
  // It may have been renamed.
  std::filesystem::path present_path() const;
  std::string_view option() const { return speaks_of_flags_ ? "--out" : "folder"; }

  std::filesystem::path path_;
  bool resume_;
  bool speaks_of_flags_;
  std::optional<File> lock_;
  std::optional<MetricsLog> metrics_;
  std::optional<double> best_score_;
  std::optional<int64_t> saved_step_;
  std::future<int64_t> saving_;  // gives its step
};

}  // namespace mezzo
