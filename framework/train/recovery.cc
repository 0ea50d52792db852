#include "mezzo/framework/train/recovery.h"

#include <algorithm>
#include <cmath>

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/numerics/fp8_failures.h"
#include "mezzo/framework/numerics/promotion.h"
#include "mezzo/framework/numerics/trial.h"
#include "mezzo/framework/optim/transaction.h"
#include "mezzo/framework/runtime/error.h"

namespace mezzo {

Recovery::Recovery(Module& model, Optimizer& optimizer, StepBatches batches, LossOfBatch loss, Group group)
    : model_(model),
      optimizer_(optimizer),
      batches_(std::move(batches)),
      loss_(std::move(loss)),
      group_(std::move(group)) {}

// Each draws the masks that it drew in the step. The trial that runs it puts the model's draws back.
std::vector<BatchLoss> Recovery::losses(int64_t step) const {
  std::vector<BatchLoss> all;
  all.reserve(batches_.count);
  batches_.source.seek(batches_.first_of(step));
  for (int64_t i = 0; i < batches_.count; ++i) {
    const Batch batch = batches_.source.next();
    // A source may fill the same tensors again.
    all.emplace_back(
        [this, step, i, copy = Batch{batch.images.clone(), batch.labels.defined() ? batch.labels.clone() : Tensor()}] {
          model_.store()->seek_draws(step, i);
          return loss_(copy);
        });
  }
  return all;
}

template <class Work>
auto Recovery::examine(int64_t step, Work work) const {
  try {
    return work(losses(step));
  } catch (const OutOfMemory&) {
    if (!make_room) throw;
    make_room();
    return work(losses(step));
  }
}

std::optional<Blame> Recovery::blame() const {
  const StepStatus status = optimizer_.status();
  if (status.overflow == Overflow::kUpdate)
    return Blame{Cause::kArithmetic, "", "the update rule", Pass::kBackward, true};
  if (status.overflow == Overflow::kFp8Scale) return blame_fp8_scale(model_);
  const int64_t step = status.steps - 1;
  const std::optional<Blame> found = examine(step, [&](const std::vector<BatchLoss>& all) -> std::optional<Blame> {
    for (int64_t i = 0; i < std::ssize(all); ++i) {
      std::optional<Blame> own = find_blame(model_, all[i], status.last_loss_scale);
      if (own) name_sample(*own, model_, batches_.source, batches_.first_of(step) + i);
      if (own) return own;
    }
    return std::nullopt;
  });
  return share_blame(group_, found);
}

std::vector<Promotion> Recovery::cure_overflow() const {
  Transaction& transaction = optimizer_.transaction();
  StepState state = transaction.read();
  StepStatus& status = state.status;
  const bool scale_is_stuck = status.overflow == Overflow::kBackward && status.loss_scale == status.last_loss_scale;
  std::vector<Promotion> promoted;
  if (status.overflow == Overflow::kFp8Scale) {
    promoted = promote_unsteady(model_, status.steps);  // the ranks' scales are the same
  } else if (status.overflow == Overflow::kForward || scale_is_stuck) {
    // What overflows only at a scale above 1 is that scale's doing.
    const float scale = std::min(status.last_loss_scale, 1.0F);
    promoted = share_promotions(group_, model_, examine(status.steps - 1, [&](const auto& all) {
                                  return promote_overflowing(model_, all, scale, loss_limit(status), status.steps);
                                }));
  }
  if (promoted.empty()) return {};

  --status.steps;
  --status.skipped_steps;
  --status.skips_in_a_row;
  status.last_skipped_step = status.skips_in_a_row > 0 ? status.steps : 0;
  status.overflow = Overflow::kNone;
  status.halted = false;
  state.scaler.futile_skips = 0;
  // It fell in vain, and the other layers need it back.
  if (scale_is_stuck) status.loss_scale = state.scaler.scale = transaction.loss_scale().initial;
  transaction.write(state);
  model_.store()->seek_draws(status.steps);
  return promoted;
}

std::vector<Promotion> Recovery::cure_underflow() const {
  const StepStatus status = optimizer_.status();
  const LossScaleOptions& options = optimizer_.transaction().loss_scale();
  // A fixed scale is the user's own choice.
  if (status.faint_parameters == 0 || !options.dynamic) return {};
  std::vector<Promotion> own;
  try {
    own = examine(status.steps - 1, [&](const std::vector<BatchLoss>& all) {
      return promote_underflowing(model_, all.front(), status.loss_scale, options.cap, status.steps);
    });
  } catch (const OutOfMemory&) {
    own.clear();  // a look in FP32 that does not fit must not end the run
  }
  return share_promotions(group_, model_, own);
}

double loss_limit(const StepStatus& status) {
  return status.first_loss == 0 ? INFINITY : kBlowUpFactor * std::max(std::abs(status.first_loss), 1.0F);
}

void name_sample(Blame& blame, Module& model, BatchSource& source, int64_t index) {
  if (blame.cause != Cause::kBadInput) return;
  source.seek(index);
  const Batch batch = source.next();
  if (!blame.place_in_batch && batch.labels.defined() && batch.labels.dtype() == DType::kInt32) {
    const Trial trial(model, false);
    const NoGrad no_grad;
    const auto classes = static_cast<float>(model(batch.images).size(-1));
    const std::vector<float> labels = batch.labels.values();
    auto bad = std::ranges::find_if(labels, [&](float label) { return label >= classes; });
    if (bad == labels.end()) bad = std::ranges::find_if(labels, [](float label) { return label < -1; });
    blame.place_in_batch = (static_cast<double>(bad - labels.begin()) + 0.5) / static_cast<double>(labels.size());
  }
  if (blame.place_in_batch.value_or(1) < 1 && batch.images.rank() > 0)
    blame.sample = source.name_of_sample(
        index, static_cast<int64_t>(*blame.place_in_batch * static_cast<double>(batch.images.size(0))));
}

}  // namespace mezzo
