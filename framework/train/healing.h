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

// Steps that were skipped since the last such report.
struct Skips {
  int64_t count = 0;
  int64_t last_step = 0;
  float loss_scale = 1;  // now
  // Of the last one. An ordinary back-off of the scale has none, nor has a repeat of the step before.
  std::optional<Blame> blame;
};

struct HealingOptions {
  int64_t accumulate = 1;  // batches to a step
  // On a GPU the host runs at most so many steps ahead, and so may have to ask again for that many steps' batches.
  int64_t lead = 64;
  Wording wording = Wording::kLibrary;
  std::function<void(const Healing&)> on_healing;
  std::function<void(const Skips&)> on_skips;
};

// A loss, and the optimizers that take a step on it as one.
struct StepPart {
  std::vector<Optimizer> optimizers;
  LossOfBatch loss;
};

// A captured training step that heals as train() does, for a loop of your own:
//
//   HealingStep step(model, optimizer, loader, loss_of_batch);
//   for (int i = 0; i < steps; ++i) step();
//
// A healthy call only launches work. At an overflow the device stops by itself; a later call notices, widens what must
// be, and makes up for the steps in between. Step n of the optimizer takes batch n of the source.
class HealingStep {
 public:
  HealingStep(Module& model, Optimizer& optimizer, BatchSource& batches, LossOfBatch loss,
              std::function<void(const Healing&)> on_healing = {});
  HealingStep(Optimizer& optimizer, BatchSource& batches, LossOfBatch loss, HealingOptions options);
  // A step of several parts, such as a critic's and then a generator's, which take the same batch in turn. Each runs
  // the models that it needs, and updates or skips by itself. An optimizer may have several parts.
  HealingStep(std::vector<StepPart> parts, BatchSource& batches, std::function<void(const Healing&)> on_healing = {});
  // It finishes, but keeps quiet about a failure.
  ~HealingStep();
  HealingStep(const HealingStep&) = delete;
  HealingStep& operator=(const HealingStep&) = delete;

  // Both throw Diverged, with the blame, when the optimizer's patience runs out.
  void operator()();
  // Waits until every call so far has had its step. Call it before you evaluate or save. The status is
  // the first optimizer's.
  StepStatus finish();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace mezzo
