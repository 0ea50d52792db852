#pragma once

#include "mezzo/framework/run/record.h"
#include "mezzo/framework/runtime/util/files.h"

namespace mezzo {

namespace events {
class Event;
}

// A run's curves, in metrics.jsonl and as TensorBoard events.
class MetricsLog {
 public:
  // Goes on after `status`. What a killed run wrote past `kept_bytes` of metrics.jsonl is dropped.
  MetricsLog(const std::filesystem::path& folder, const StepStatus& status, int64_t kept_bytes);

  // A point about once a second.
  void note_progress(const Progress& progress);
  void note_epoch(const Progress& progress);
  void note_healing(const Healing& healing) const { lines_.write(json_line(record_of(healing))); }

  // Drops what came after `status`, at which metrics.jsonl had that size.
  void go_back(const StepStatus& status, int64_t kept_bytes);

  int64_t bytes() const { return lines_.size(); }

 private:
  void add_point(const Progress& progress);
  void write_scalars(int64_t step, const std::vector<std::pair<std::string, double>>& scalars) const;
  void write(events::Event& event) const;

  File lines_;
  File events_;
  StepStatus at_last_point_;
  double seconds_at_last_point_ = 0;
};

}  // namespace mezzo
