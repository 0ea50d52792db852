#pragma once

#include "mezzo/framework/module/model_state.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"

namespace mezzo {

// Within its scope, a model can run forward and backward, one op at a time, and leave no trace: its gradients start
// at zero, and they, its buffers and its random draws are put back at the end.
class [[nodiscard]] Trial {
 public:
  Trial(const Module& model, bool in_fp32);
  ~Trial() noexcept(false);
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  // The next pass starts as the first did, but for the gradients.
  void rewind() const;
  // Whether a kernel has raised the overflow flag. It waits for the device.
  bool has_overflowed() const { return overflows_.reader()(); }

 private:
  ModelState& model_;
  // Each tensor, and what it held.
  std::vector<std::pair<Tensor, Tensor>> gradients_;
  std::vector<std::pair<Tensor, Tensor>> others_;
  ExecutionScope unfused_;
  Scoped<bool> in_fp32_;
  Scoped<bool> keeps_all_{thread_context().may_recompute, false};
  Scoped<bool> step_is_open_;
  LossScope loss_;
  OverflowScope overflows_;
};

// Backward from a scalar loss, times `scale`.
void scaled_backward(const Tensor& loss, float scale);

}  // namespace mezzo
