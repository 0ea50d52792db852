#pragma once

#include <future>

#include "mezzo/framework/run/metrics_log.h"

namespace mezzo {

// Where a run keeps config.textproto, its checkpoints and its metrics.
class RunFolder {
 public:
  // Refuses a folder in which a run is going on, or, without `resume`, has gone on. Nothing is written until begin().
  RunFolder(std::filesystem::path path, bool resume, Wording wording = Wording::kLibrary);

  // Empty, if the run has saved none.
  std::filesystem::path last_checkpoint() const;
  // The state to go back to, should the run diverge; empty if it has none.
  std::filesystem::path sound_checkpoint() const;

  void begin_afresh(const std::string& config, Checkpoint start);
  // It writes nothing until the run gets further. `sound` may be null.
  void begin_after(const std::string& config, const Checkpoint& continued, const Checkpoint* sound,
                   const std::function<void(const std::string&)>& notice);
  void write(const std::string& name, const std::string& content) const;
  // It also throws the failure of a checkpoint that was being written.
  void note_progress(const Progress& progress);
  void note_healing(const Healing& healing) { metrics().note_healing(healing); }
  void note_epoch(const Progress& progress) { metrics().note_epoch(progress); }

  // Writes in the background, while training goes on.
  void save(Checkpoint checkpoint, const Progress& progress);
  // Waits for that, and returns a sentence on what is saved.
  std::string finish_saving();
  // For a run that has reached its end, and so needs no state to go back to.
  void finish();

  const std::optional<Progress::Best>& best() const { return best_; }

 private:
  // A checkpoint's place in the run.
  struct Mark {
    StepStatus status;
    int64_t metrics_bytes = 0;
  };

  static Mark mark_of(const Checkpoint& checkpoint);
  void claim();
  MetricsLog& metrics();
  void write_within(const std::function<void(const std::filesystem::path&)>& work) const;
  // It may have been renamed.
  std::filesystem::path present_path() const;
  std::string_view option() const { return speaks_of_flags_ ? "--out" : "folder"; }

  std::filesystem::path path_;
  bool resume_;
  bool speaks_of_flags_;
  std::string config_;
  std::optional<File> lock_;
  std::optional<MetricsLog> metrics_;
  std::optional<Progress::Best> best_;
  std::optional<Mark> last_;
  Mark sound_;
  std::future<std::optional<Mark>> saving_;  // gives that of last.safetensors, if it wrote it
};

}  // namespace mezzo
