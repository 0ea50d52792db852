#pragma once

#include <deque>

#include "mezzo/framework/io/checkpoint.h"
#include "mezzo/framework/numerics/blame.h"

namespace mezzo {

// Tells when a run has diverged, and keeps a state from before its loss blew up.
class DivergenceWatch {
 public:
  // `restore` is TrainOptions::restore_sound_state. Without it, the present state is taken to be sound.
  DivergenceWatch(Module& model, Optimizer& optimizer, const Bookmark& bookmark, std::function<Bookmark()> restore);

  // After each burst of steps, with the blame of its last if there is one.
  void note_burst(const StepStatus& before, const StepStatus& now, const std::optional<Blame>& blame);
  // The present state becomes the one to go back to, once later steps have shown that it is sound. Every rank
  // must call it.
  void offer_state(const Bookmark& bookmark);

  // The last update has done it, which no later step is left to show.
  void note_failed_weights() { weights_failed_ = true; }

  // The last losses were those of outliers.
  void note_sound_weights() { is_high_ = false; }
  // The next step will show whether the state that was offered is sound, so the host must see it alone.
  bool awaits_step() const { return candidate_.has_value(); }

  // What shows it, as in "after 16 skipped in a row"; empty if the run has not diverged. `steps` are the run's own.
  std::string evidence(const StepStatus& status, int64_t steps, bool is_last) const;
  // Whether the weights are to blame, so that no precision or scale would save them.
  bool has_blown_up() const { return is_high_ || weights_failed_; }
  bool is_high() const { return is_high_; }
  Bookmark go_back();
  // The optimizer's steps in the state to go back to; nothing while that is the one that `restore` has.
  std::optional<int64_t> sound_step() const { return sound_ ? std::optional(sound_->steps) : std::nullopt; }

 private:
  struct Snapshot {
    // Each of the model's and the optimizer's tensors, and what it held.
    std::vector<std::pair<Tensor, Tensor>> tensors;
    std::vector<std::tuple<size_t, int, Tensor>> kept;
    Bookmark bookmark;
    std::vector<Promotion> promotions;
    int64_t steps;
  };

  Snapshot snapshot(const Bookmark& bookmark) const;

  Module& model_;
  Optimizer& optimizer_;
  std::function<Bookmark()> restore_;
  std::optional<Snapshot> sound_;
  std::optional<Snapshot> candidate_;
  // The recent steps that were skipped for the model's own fault.
  std::deque<int64_t> failures_;
  double last_loss_;
  bool is_high_;  // from a blow-up until the loss is back where it began
  bool weights_failed_ = false;
};

}  // namespace mezzo
