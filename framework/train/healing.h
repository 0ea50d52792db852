#pragma once

#include "mezzo/framework/data/batch_source.h"
#include "mezzo/framework/numerics/blame.h"
#include "mezzo/framework/optim/optimizer.h"

namespace mezzo {

// Sites that were widened together.
struct Healing {
  std::vector<Promotion> promoted;
  bool underflow = false;  // otherwise an overflow, whose step was then taken again

  // One line.
  std::string message() const;
};

// A captured training step that heals as train() does, for a loop of your own:
//
//   HealingStep step(model, optimizer, loader, [&](const Batch& batch) { return mse_loss(model(batch.images),
//   batch.labels); }); for (int i = 0; i < steps; ++i) step();
//
// A healthy call only launches work. At an overflow the device stops by itself; a later call notices, widens what must
// be, and makes up for the steps in between. Step n of the optimizer takes batch n of the source.
class HealingStep {
 public:
  HealingStep(Module& model, Optimizer& optimizer, BatchSource& batches, LossOfBatch loss,
              std::function<void(const Healing&)> on_healing = {});
  // It finishes, but keeps quiet about a failure.
  ~HealingStep();
  HealingStep(const HealingStep&) = delete;
  HealingStep& operator=(const HealingStep&) = delete;

  // Both throw Diverged, with the blame, when the optimizer's patience runs out.
  void operator()();
  // Waits until every call so far has had its step. Call it before you evaluate or save.
  StepStatus finish();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace mezzo
