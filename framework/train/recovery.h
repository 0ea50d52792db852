#pragma once

#include "mezzo/framework/data/batch_source.h"
#include "mezzo/framework/numerics/blame.h"
#include "mezzo/framework/numerics/trial.h"
#include "mezzo/framework/optim/optimizer.h"

namespace mezzo {

// Where the batches of a step come from.
struct StepBatches {
  BatchSource& source;
  std::function<int64_t(int64_t step)> first_of;  // for the optimizer's step, from 0
  int64_t count = 1;
};

// Runs a step of some optimizers that share a loss again, to explain or to cure it. They must have paused there, and
// with a group every rank must call alike. It moves the source.
class Recovery {
 public:
  // A healthy run is held against FP32 before its first update, and then at most this often.
  static constexpr int64_t kStepsBetweenLooks = 2000;

  Recovery(std::vector<Optimizer> optimizers, StepBatches batches, LossOfBatch loss, Group group = {});

  // `step` is the number that `first_of` takes.
  std::optional<Blame> blame(int64_t step) const;
  // Widens what no loss scale cures. If it does, the optimizers forget the step, so that it is taken again.
  std::vector<Promotion> cure_overflow(int64_t step) const;
  // Of a step that is yet to be taken. Nothing if its batch is not finite, so that it cannot tell.
  std::optional<std::vector<Promotion>> cure_underflow(int64_t step) const;
  // Of all the step's models.
  std::vector<Promotion> promotions() const { return models().promotions(); }

  // Called once when memory runs out, to free some.
  std::function<void()> make_room;

 private:
  StepModels& models() const;
  std::vector<const Draws*> draws() const;
  std::vector<BatchLoss> losses(int64_t step, bool rewinds) const;
  template <class Work>
  auto examine(int64_t step, bool rewinds, Work work) const;

  std::vector<Optimizer> optimizers_;
  StepBatches batches_;
  LossOfBatch loss_;
  Group group_;
  mutable StepModels models_;
};

// Whether a run is due for that look after so many steps: ever more rarely, unless some gradients are faint.
bool is_due_for_look(int64_t steps, const StepStatus& status);

// Gives a blame on bad input the name of its sample.
void name_sample(Blame& blame, StepModels& models, const LossOfBatch& loss, BatchSource& source, int64_t batch);

}  // namespace mezzo
