#pragma once

#include "mezzo/framework/runtime/device/stream.h"
#include "mezzo/framework/train/healing.h"

namespace mezzo {

// HealingStep for a loop that another framework owns, which hands each batch over once and cannot be asked for it
// again. So the last few are kept, each with the optimizer's settings of its time.
class FedSteps {
 public:
  // The loss gets the batch's tensors as `named`.
  FedSteps(Optimizer optimizer, LossOfBatch loss, HealingOptions options);
  ~FedSteps();
  FedSteps(const FedSteps&) = delete;
  FedSteps& operator=(const FedSteps&) = delete;

  // Copies the tensors, from the host or in order with `stream` from the model's GPU, so the caller may then reuse
  // them. Each `accumulate` calls make a step. If that throws, the batches that have had no step are dropped.
  void feed(const std::map<std::string, Tensor>& batch, const std::vector<GroupSettings>& settings,
            CUstream_st* stream = nullptr);
  // As HealingStep's.
  StepStatus finish();
  // Batches that wait for the rest of their step.
  int64_t waiting() const { return step_ ? fed_ % options_.accumulate : 0; }

 private:
  class Ring;

  void start();
  void guarded(const std::function<void()>& work);

  Optimizer optimizer_;
  LossOfBatch loss_;
  HealingOptions options_;
  std::unique_ptr<Ring> ring_;
  std::optional<HealingStep> step_;
  int64_t fed_ = 0;
};

}  // namespace mezzo
