#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "mezzo/framework/amp/loss_scaler.h"
#include "mezzo/framework/distributed/group.h"
#include "mezzo/framework/module/module.h"
#include "mezzo/framework/optim/groups.h"
#include "mezzo/framework/optim/schedule.h"

namespace mezzo {

struct SgdOptions {
  float lr = 0.1F;
  float momentum = 0;
  bool nesterov = false;
  float weight_decay = 0;
  Schedule schedule;
  // The limit on the L2 norm of the true gradient; 0 for none.
  float clip_norm = 0;
  // By default dynamic once any part of the model runs in FP16, and until then none.
  std::optional<LossScaleOptions> loss_scale;
};

struct AdamWOptions {
  float lr = 1e-3F;
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float epsilon = 1e-8F;
  float weight_decay = 0.01F;
  // As for SGD.
  Schedule schedule;
  float clip_norm = 0;
  std::optional<LossScaleOptions> loss_scale;
};

struct OptimizerOptions {
  // As for SGD. The norm is over all groups.
  float clip_norm = 0;
  std::optional<LossScaleOptions> loss_scale;
  // Each of these ranks updates a part of the weights, and keeps only its moments. It implies distribute(). Every rank
  // must restore a checkpoint for itself, and freeze the same layers.
  Group sharded_over;
};

// What was not finite in a step that was skipped.
enum class Overflow : uint8_t {
  kNone,
  kBackward,  // only gradients: a smaller loss scale may cure it
  kForward,   // a value on the way to the loss, or a buffer
  kUpdate,    // what the update rule made of finite gradients
  kFp8Scale,  // nothing, but a tensor did not fit its FP8 scale
};

struct StepStatus {
  int64_t steps = 0;  // attempted
  int64_t skipped_steps = 0;
  int64_t skips_in_a_row = 0;
  int64_t last_skipped_step = 0;
  float loss_scale = 1;
  // Of the last step, even if it was skipped.
  float loss = 0;
  float gradient_norm = 0;
  Overflow overflow = Overflow::kNone;
  float last_loss_scale = 1;
  // Of the last update, in the first group.
  float lr = 0;
  // The sum of the loss over all steps that were not skipped.
  double loss_total = 0;
  // The scaler's patience ran out. From then on step() changes nothing.
  bool halted = false;
  // Likewise, until resume().
  bool paused = false;
  // Of the first update, against which a run tells that it has blown up.
  float first_loss = 0;
  // In the last update: how many parameters had a gradient so small that FP16 may have flushed it.
  int32_t faint_parameters = 0;
  // A bit for each of the last 32 steps that was skipped, the latest lowest.
  uint32_t recent_skips = 0;
  // Above 0 after a loss that was far above the first. After several in a row, it counts down as the loss stays low.
  int32_t high_updates = 0;

  constexpr int64_t updates() const { return steps - skipped_steps; }
};

class Transaction;

// Scales the loss, and makes each step a transaction: if anything in it is not finite, the weights, moments, buffers
// and schedules stay as they were. All is decided on the device, so only status() waits for it. Copies share all.
class Optimizer {
 public:
  // `model` may be a layer of one. Parameters outside it, in no group, or of another model get no gradient from this
  // optimizer. Every other model that has run since the last decision is part of the step: its buffers change only if
  // the step is committed.
  Optimizer(Module& model, const std::vector<ParameterGroup>& groups, const OptimizerOptions& options = {});

  // Adds the scaled gradient of a scalar loss. Several calls before step() make one step on their mean. With `weight`,
  // an FP32 scalar from 0 to about 1 such as counted_share(), it is a weighted mean, over the ranks too.
  void backward(const Tensor& loss);
  void backward(const Tensor& loss, const Tensor& weight);
  // The same, but other ranks hear of it only with the next backward() or step().
  void accumulate(const Tensor& loss);
  void accumulate(const Tensor& loss, const Tensor& weight);
  // Updates or skips, and clears the gradients. A parameter that backward did not reach stays as it is.
  void step();

  // From now on steps take the mean gradient, loss and running statistics of all ranks, so all update or skip alike.
  // Every rank starts from rank 0's model and optimizer. For a process alone it does nothing.
  void distribute(const Group& group);

  // For a sharded one: gathers the moments in each rank's host memory, so that any can make a Checkpoint before the
  // next step. Every rank must call it, as train() does. For another it does nothing.
  void consolidate();

  // Throws MachineError if another rank has been lost.
  StepStatus status() const;
  LossScaler scaler() const;
  // Goes on from another's counts. The scale keeps to this one's options, and starts afresh if the other had halted.
  void restore(const StepStatus& status, const LossScaler& scaler);

  // Makes the device stop at a step that is skipped for this reason or a worse one, or at a scale that can fall no
  // further, so that a host which looks only now and then finds the weights of that step. kNone, the default, never
  // stops. It also resumes.
  void pause_after(Overflow overflow);
  void resume();
  // Momentum, or Adam's two moments, each laid out like the model's parameters that train, in a row, or like this
  // rank's part of them.
  const std::vector<Tensor>& moments() const;

  // Not part of the API.
  Transaction& transaction() const { return *transaction_; }

 private:
  std::shared_ptr<Transaction> transaction_;
};

// One loss for several optimizers, which then update or skip as one, at the first call of step() on any of them. Each
// clips and schedules for itself. The first one's loss scale is used.
void backward(const std::vector<Optimizer>& optimizers, const Tensor& loss);

// The forms with one group.
class Sgd : public Optimizer {
 public:
  explicit Sgd(Module& model, const SgdOptions& options = {});
};

class AdamW : public Optimizer {
 public:
  explicit AdamW(Module& model, const AdamWOptions& options = {});
};

// Within its scope the model holds the moving averages in place of its weights and of their layers' buffers, such as
// running statistics, to be evaluated or saved. The optimizer takes no step.
class [[nodiscard]] AveragedWeights {
 public:
  explicit AveragedWeights(const Optimizer& optimizer);
  ~AveragedWeights() noexcept(false);
  AveragedWeights(const AveragedWeights&) = delete;
  AveragedWeights& operator=(const AveragedWeights&) = delete;

 private:
  Optimizer optimizer_;
};

}  // namespace mezzo
