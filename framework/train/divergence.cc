#include "mezzo/framework/train/divergence.h"

#include <fmt/format.h>

#include <cmath>

#include "mezzo/framework/io/run_state.h"
#include "mezzo/framework/optim/transaction.h"
#include "mezzo/framework/train/recovery.h"

namespace mezzo {
namespace {

constexpr int64_t kWindow = 32;
constexpr int64_t kLongStreak = 8;

}  // namespace

DivergenceWatch::DivergenceWatch(Module& model, Optimizer& optimizer, const Bookmark& bookmark,
                                 std::function<Bookmark()> restore)
    : model_(model),
      optimizer_(optimizer),
      restore_(std::move(restore)),
      last_loss_(optimizer.status().loss),
      is_high_(bookmark.blown_up) {
  (restore_ ? candidate_ : sound_) = snapshot(bookmark);
}

// A small state stays on its device, where a copy takes no time. A large one has long epochs, and needs the room.
DivergenceWatch::Snapshot DivergenceWatch::snapshot(const Bookmark& bookmark) const {
  constexpr int64_t kSmallBytes = 256 << 20;
  Transaction& transaction = optimizer_.transaction();
  const ModelState& model = transaction.model();
  Updates& updates = transaction.updates();
  updates.consolidate();
  const bool is_small = model.masters.bytes() * (1 + std::ssize(updates.moments)) <= kSmallBytes;
  const auto copy = [&](const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    return !is_small && tensor.device().is_cuda() ? moved(tensor, Device::cpu()) : copy_of(tensor);
  };
  Snapshot taken{{}, {}, bookmark, model_.promotions(), optimizer_.status().steps};
  for (const Tensor& tensor : {model.staged, updates.counts, updates.average_buffers, transaction.state(),
                               model.fp8->scales, model.draws.counter, thread_draws(model.device()).counter}) {
    if (tensor.defined()) taken.tensors.emplace_back(tensor, copy(tensor));
  }
  for (size_t i = 0; i < model.parameters.size(); ++i) {
    if (updates.group_of(i) == nullptr) continue;
    // No step changes the host's copy of a frozen one.
    const Tensor& master = model.parameters[i].tensor;
    taken.tensors.emplace_back(master,
                               master.impl().storage->parked.defined() ? without_fetching(master) : copy(master));
    for (const int which : updates.kinds_kept(i)) taken.kept.emplace_back(i, which, copy(updates.kept(i, which)));
  }
  return taken;
}

void DivergenceWatch::offer_state(const Bookmark& bookmark) {
  candidate_.reset();
  candidate_ = snapshot(bookmark);
}

void DivergenceWatch::note_burst(const StepStatus& before, const StepStatus& now, const std::optional<Blame>& blame) {
  const bool is_foreign = blame && (blame->cause == Cause::kBadInput || blame->cause == Cause::kInjected);
  // Until the first update, the scale is only finding its level.
  const bool is_search = now.updates() == 0 && now.loss_scale < before.loss_scale;
  for (int64_t age = std::min(now.steps - before.steps, kWindow); age-- > 0 && !is_foreign && !is_search;) {
    if ((now.recent_skips >> age & 1) != 0) failures_.push_back(now.steps - age);
  }
  while (!failures_.empty() && failures_.front() <= now.steps - kWindow) failures_.pop_front();

  if (now.updates() > before.updates()) {
    if (now.skips_in_a_row == 0) last_loss_ = now.loss;
    weights_failed_ = false;
    is_high_ = now.high_updates > 0;
    if (candidate_ && !candidate_->bookmark.blown_up && !is_high_ && last_loss_ <= loss_limit(now) / 5)
      sound_ = *std::move(candidate_);
    candidate_.reset();
  }
  // One update can take the weights from a sound loss to one that is never finite.
  const bool is_a_scales_fault = now.overflow == Overflow::kBackward || now.overflow == Overflow::kFp8Scale;
  if (blame && !is_foreign && !is_a_scales_fault && now.updates() > 0) weights_failed_ = true;
}

std::string DivergenceWatch::evidence(const StepStatus& status, int64_t steps, bool is_last) const {
  // A run can end before the scaler's patience does, in skips that no smaller scale was going to cure.
  const bool incurable = status.overflow >= Overflow::kForward || status.loss_scale == status.last_loss_scale;
  const int64_t long_streak = std::min(kLongStreak, weights_failed_ ? steps / 2 + 1 : steps);
  if (status.halted || (is_last && incurable && status.skips_in_a_row >= long_streak))
    return fmt::format("after {} skipped in a row", status.skips_in_a_row);

  const int64_t window = is_last ? std::min(kWindow, steps) : kWindow;
  const int64_t failures = std::ssize(failures_);
  if (failures >= kLongStreak && failures >= (is_high_ ? window / 2 : window * 3 / 4))
    return fmt::format("with {} of the last {} skipped", failures, std::min(window, steps));
  if (is_last && is_high_)
    return fmt::format("with a loss that began at {:.3g}, blew up and is still {:.3g}", status.first_loss, last_loss_);
  return "";
}

Bookmark DivergenceWatch::go_back() {
  if (!sound_) return restore_();
  for (const auto& [live, held] : sound_->tensors) live.copy_from(held);
  for (const auto& [slot, which, held] : sound_->kept) optimizer_.transaction().updates().set_kept(slot, which, held);
  model_.store()->refresh_copies();
  apply_promotions(sound_->promotions, model_);
  return sound_->bookmark;
}

}  // namespace mezzo
