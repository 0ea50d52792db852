#include "mezzo/framework/train/recovery.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/numerics/fp8_failures.h"
#include "mezzo/framework/numerics/promotion.h"
#include "mezzo/framework/numerics/trial.h"
#include "mezzo/framework/optim/transaction.h"
#include "mezzo/framework/runtime/error.h"

namespace mezzo {

Recovery::Recovery(std::vector<Optimizer> optimizers, StepBatches batches, LossOfBatch loss, Group group)
    : optimizers_(std::move(optimizers)),
      batches_(std::move(batches)),
      loss_(std::move(loss)),
      group_(std::move(group)) {
  for (const Optimizer& optimizer : optimizers_) {
    const std::shared_ptr<ModelState> model = optimizer.transaction().model().shared_from_this();
    if (std::ranges::count(models_.all, model) == 0) models_.all.push_back(model);
  }
  models_.trained = models_.all.size();
}

StepModels& Recovery::models() const {
  for (const auto& guest : optimizers_.front().transaction().guests()) {
    if (std::ranges::count(models_.all, guest) == 0) models_.all.push_back(guest);
  }
  return models_;
}

std::vector<const Draws*> Recovery::draws() const {
  std::vector<const Draws*> all = {&thread_draws(models_.all.front()->device())};
  for (const auto& model : models().all) all.push_back(&model->draws);
  return all;
}

// With `rewinds`, each draws what it drew in the last step. The trial that runs it puts the counters back.
std::vector<BatchLoss> Recovery::losses(int64_t step, bool rewinds) const {
  std::vector<BatchLoss> all;
  all.reserve(batches_.count);
  batches_.source.seek(batches_.first_of(step));
  for (int64_t i = 0; i < batches_.count; ++i) {
    Batch batch = batches_.source.next();
    // A source may fill the same tensors again.
    const auto keep = [](Tensor& tensor) { tensor = tensor.defined() ? copy_of(tensor) : tensor; };
    keep(batch.images);
    keep(batch.labels);
    std::ranges::for_each(std::views::values(batch.named), keep);
    all.emplace_back([this, i, batch, counters = rewinds ? draws() : std::vector<const Draws*>()] {
      for (const Draws* each : counters) each->rewind(i);
      return loss_(batch);
    });
  }
  return all;
}

template <class Work>
auto Recovery::examine(int64_t step, bool rewinds, Work work) const {
  try {
    return work(losses(step, rewinds));
  } catch (const OutOfMemory&) {
    if (!make_room) throw;
    make_room();
    return work(losses(step, rewinds));
  }
}

std::optional<Blame> Recovery::blame(int64_t step) const {
  const StepStatus status = optimizers_.front().status();
  if (status.overflow == Overflow::kUpdate)
    return Blame{Cause::kArithmetic, "", "the update rule", Pass::kBackward, true};
  if (status.overflow == Overflow::kFp8Scale) return blame_fp8_scale(models());
  const std::optional<Blame> found =
      examine(step, true, [&](const std::vector<BatchLoss>& all) -> std::optional<Blame> {
        for (int64_t i = 0; i < std::ssize(all); ++i) {
          std::optional<Blame> own = find_blame(models(), all[i], status.last_loss_scale);
          if (own) name_sample(*own, models(), loss_, batches_.source, batches_.first_of(step) + i);
          if (own) return own;
        }
        return std::nullopt;
      });
  return share_blame(group_, found);
}

std::vector<Promotion> Recovery::cure_overflow(int64_t step) const {
  const StepStatus last = optimizers_.front().status();
  const bool scale_is_stuck = last.overflow == Overflow::kBackward && last.loss_scale == last.last_loss_scale;
  std::vector<Promotion> promoted;
  if (last.overflow == Overflow::kFp8Scale) {
    promoted = promote_unsteady(models(), last.steps);  // the ranks' scales are the same
  } else if (last.overflow == Overflow::kForward || scale_is_stuck) {
    // What overflows only at a scale above 1 is that scale's doing.
    const float scale = std::min(last.last_loss_scale, 1.0F);
    const std::vector<Promotion> own = examine(step, true, [&](const auto& all) {
      return promote_overflowing(models(), all, scale, loss_limit(last), last.steps);
    });
    promoted = share_promotions(group_, models(), own);
  }
  if (promoted.empty()) return {};

  for (const Optimizer& optimizer : optimizers_) {
    StepState state = optimizer.transaction().read();
    StepStatus& status = state.status;
    --status.steps;
    --status.skipped_steps;
    --status.skips_in_a_row;
    status.recent_skips >>= 1;
    status.last_skipped_step = status.skips_in_a_row > 0 ? status.steps : 0;
    status.overflow = Overflow::kNone;
    status.halted = false;
    state.scaler.futile_skips = 0;
    // It fell in vain, and the other layers need it back.
    if (scale_is_stuck) status.loss_scale = state.scaler.scale = optimizer.transaction().loss_scale().initial;
    optimizer.transaction().write(state);
  }
  for (const Draws* each : draws()) each->rewind();
  return promoted;
}

std::optional<std::vector<Promotion>> Recovery::cure_underflow(int64_t step) const {
  const Optimizer& optimizer = optimizers_.front();
  const LossScaleOptions& options = optimizer.transaction().loss_scale();
  // What a fixed scale flushes is the user's own choice.
  const float cap = options.dynamic ? std::max(options.cap, options.initial) : LossScaleOptions().cap;
  std::optional<std::vector<Promotion>> own;
  try {
    own = examine(step, false, [&](const std::vector<BatchLoss>& all) {
      return promote_underflowing(models(), all.front(), cap, optimizer.status().steps + 1);
    });
  } catch (const OutOfMemory&) {
    own.emplace();  // a look in FP32 that does not fit must not end the run
  }
  const bool any_could_tell = group_.smallest(own ? 0 : 1) == 0;
  if (!any_could_tell) return std::nullopt;
  return share_promotions(group_, models(), own.value_or(std::vector<Promotion>()));
}

bool is_due_for_look(int64_t steps, const StepStatus& status) {
  const auto rounds = static_cast<uint64_t>(steps / Recovery::kStepsBetweenLooks);
  return steps % Recovery::kStepsBetweenLooks == 0 && rounds > 0 &&
         (status.faint_parameters > 0 || std::has_single_bit(rounds));
}

void name_sample(Blame& blame, StepModels& models, const LossOfBatch& loss, BatchSource& source, int64_t index) {
  if (blame.cause != Cause::kBadInput) return;
  source.seek(index);
  const Batch batch = source.next();
  if (!blame.place_in_batch && batch.labels.defined() && batch.labels.dtype() == DType::kInt32) {
    Trial trial(models, false);
    const NoGrad no_grad;
    float classes = INFINITY;
    trial.watcher = [&](const Tensor& output) {
      classes = output.rank() > 0 ? static_cast<float>(output.size(-1)) : classes;
    };
    loss(batch);
    const std::vector<float> labels = batch.labels.values();
    auto bad = std::ranges::find_if(labels, [&](float label) { return label >= classes; });
    if (bad == labels.end()) bad = std::ranges::find_if(labels, [](float label) { return label < -1; });
    blame.place_in_batch = (static_cast<double>(bad - labels.begin()) + 0.5) / static_cast<double>(labels.size());
  }
  if (blame.place_in_batch.value_or(1) < 1 && batch.size() > 0)
    blame.sample =
        source.name_of_sample(index, static_cast<int64_t>(*blame.place_in_batch * static_cast<double>(batch.size())));
}

}  // namespace mezzo
