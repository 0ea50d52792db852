#pragma once

#include "mezzo/framework/data/batch_source.h"
#include "mezzo/framework/numerics/blame.h"
#include "mezzo/framework/optim/optimizer.h"

namespace mezzo {

// Where the batches of a step come from.
struct StepBatches {
  BatchSource& source;
  std::function<int64_t(int64_t step)> first_of;  // for the optimizer's step, from 0
  int64_t count = 1;
};

// Runs the optimizer's last step again, to explain or to cure it. The optimizer must have paused there, and with a
// group every rank must call alike. It moves the source.
class Recovery {
 public:
  // A healthy run is examined for underflow after its first update, and then at most this often.
  static constexpr int64_t kStepsBetweenLooks = 2000;

  Recovery(Module& model, Optimizer& optimizer, StepBatches batches, LossOfBatch loss, Group group = {});

  std::optional<Blame> blame() const;
  // Widens what no loss scale cures. If it does, the optimizer forgets the step, so that it is taken again.
  std::vector<Promotion> cure_overflow() const;
  std::vector<Promotion> cure_underflow() const;

  // Called once when memory runs out, to free some.
  std::function<void()> make_room;

 private:
  std::vector<BatchLoss> losses(int64_t step) const;
  template <class Work>
  auto examine(int64_t step, Work work) const;

  Module& model_;
  Optimizer& optimizer_;
  StepBatches batches_;
  LossOfBatch loss_;
  Group group_;
};

inline constexpr double kBlowUpFactor = 10;
// A loss above this has blown up. It is infinite until the first update.
double loss_limit(const StepStatus& status);

// Gives a blame on bad input the name of its sample.
void name_sample(Blame& blame, Module& model, BatchSource& source, int64_t batch);

}  // namespace mezzo
