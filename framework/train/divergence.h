#pragma once

#include <deque>

#include "mezzo/framework/io/checkpoint.h"
#include "mezzo/framework/numerics/blame.h"

namespace mezzo {

// Tells when a run has diverged, and keeps a state from before its loss blew up.
class DivergenceWatch {
 public:
  DivergenceWatch(Module& model, Optimizer& optimizer, const Bookmark& bookmark);

  // After each burst of steps, with the blame of its last if there is one.
  void note_burst(const StepStatus& before, const StepStatus& now, const std::optional<Blame>& blame);
  // The present state becomes the one to go back to, once later steps have shown that it is sound.
  void offer_state(const Bookmark& bookmark);

  // What shows it, as in "after 16 skipped in a row"; empty if the run has not diverged. `steps` are the run's own.
  std::string evidence(const StepStatus& status, int64_t steps, bool is_last) const;
  // Whether the weights are to blame, so that no precision or scale would save them.
  bool has_blown_up() const { return is_high_ || weights_failed_; }
  Bookmark go_back();

 private:
  struct Snapshot {
    std::vector<Tensor> tensors;
    Bookmark bookmark;
    std::vector<Promotion> promotions;
  };

  Snapshot snapshot(const Bookmark& bookmark) const;

  Module& model_;
  Optimizer& optimizer_;
  Snapshot sound_;
  std::optional<Snapshot> candidate_;
  // The recent steps that were skipped for the model's own fault.
  std::deque<int64_t> failures_;
  double recent_loss_ = 0;
  bool is_high_ = false;  // from a blow-up until the loss is back where it began
  bool weights_failed_ = false;
};

}  // namespace mezzo
