#pragma once

#include "mezzo/framework/optim/reducer.h"
#include "mezzo/framework/optim/unadded_gradients.h"
#include "mezzo/framework/optim/updates.h"

namespace mezzo {

// What an Optimizer does around its updates: it scales the loss, scans the step, decides, and commits or rolls back.
class Transaction {
 public:
  Transaction(Module& module, const std::vector<ParameterGroup>& groups, const OptimizerOptions& options);

  // With `shares`, other ranks hear of the gradients while backward runs.
  void backward(const Tensor& loss, const Tensor& weight, bool shares);
  void step();
  // Drops a step that has begun.
  void abandon();
  void distribute(const Group& group);

  // These wait for the device.
  StepState read() const;
  void write(const StepState& state) const;
  void restore(const StepStatus& status, const LossScaler& scaler);

  void swap_average();
  bool holds_average() const { return holds_average_; }

  ModelState& model() const { return *model_; }
  const Group& group() const { return group_; }
  const Updates& updates() const { return updates_; }
  const LossScaleOptions& loss_scale() const { return limits_.loss_scale; }
  // Where the StepState lies.
  const Tensor& state() const { return state_; }
  // With the model's copies, which follow from them, these are all that a step changes.
  std::vector<Tensor> tensors() const;

 private:
  void check_loss(const Tensor& loss, const Tensor& weight) const;
  void scale_if_fp16(const Tensor& loss);
  Tensor seed_for(const Tensor& loss, const Tensor& weight);
  std::shared_ptr<const UnaddedGradients> take_unadded();
  StepMemory memory(const Tensor& terms) const;
  Fp8Pass fp8_pass(bool is_decided) const;

  std::shared_ptr<ModelState> model_;
  Updates updates_;
  StepLimits limits_;
  Tensor state_;
  Group group_;
  std::unique_ptr<Reducer> reducer_;
  std::weak_ptr<const UnaddedGradients> unadded_;
  // While the default scale is none: the scaler to go on with when FP16 turns up.
  std::optional<LossScaler> dormant_;
  bool has_own_gradients_ = false;
  bool has_gradients_ = false;
  bool holds_average_ = false;
  // Overflows up to the first are those of an earlier backward pass, and from the second on, this step's.
  uint64_t stamp_of_last_backward_ = 0;
  uint64_t first_stamp_ = 0;
};

}  // namespace mezzo
