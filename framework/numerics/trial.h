#pragma once

#include <functional>
#include <vector>

#include "mezzo/framework/module/model_state.h"
#include "mezzo/framework/numerics/blame.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/runtime/execution.h"

namespace mezzo {

// The models of a step: first those that it trains, then the others, as they turn up.
struct StepModels {
  // Throws InvalidInput, in the name of `user`, unless it is a whole model.
  static StepModels of(const Module& model, std::string_view user) {
    return {{whole_state_of(model, user).shared_from_this()}};
  }

  std::vector<Slot> trained_parameters() const;
  // Null if it is none of theirs.
  ModelState* owner_of(const Site& site) const;
  // What messages call it; empty for the first, unless it has a name.
  std::string name_of(const ModelState* model) const;
  std::vector<Promotion> promotions() const;

  std::vector<std::shared_ptr<ModelState>> all;
  size_t trained = 1;
};

// Within its scope, models can run forward and backward, one op at a time, and leave no trace: gradients start at zero,
// and they, the buffers, the FP8 scales and the random draws are put back at the end.
class [[nodiscard]] Trial final : private ModelWatcher {
 public:
  // It adds any other model that runs.
  Trial(StepModels& models, bool in_fp32);
  ~Trial() override;
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  // From a scalar loss, times `scale`, into the models that train.
  void backward(const Tensor& loss, float scale) const;
  // The next pass starts as the first did, but for the gradients.
  void rewind() const;
  // Whether a kernel has raised the overflow flag. It waits for the device.
  bool has_overflowed() const { return overflows_.reader()(); }

  // Sees the output of each call of a model.
  std::function<void(const Tensor&)> watcher;

 private:
  void on_model(const std::shared_ptr<ModelState>& model) override;
  void on_output(const Tensor& output) override;
  void save(ModelState& model);

  StepModels& models_;
  // Each tensor, and what it held.
  std::vector<std::pair<Tensor, Tensor>> saved_;
  std::vector<std::function<void()>> at_end_;
  ExecutionScope unfused_;
  Scoped<bool> in_fp32_;
  Scoped<bool> keeps_all_{thread_context().may_recompute, false};
  Scoped<ModelWatcher*> watching_{thread_context().model_watcher, this};
  LossScope loss_;
  OverflowScope overflows_;
};

std::optional<Blame> find_blame(StepModels& models, const BatchLoss& loss, float loss_scale);

}  // namespace mezzo
