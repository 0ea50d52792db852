#include "mezzo/framework/numerics/trial.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

using Saved = std::vector<std::pair<Tensor, Tensor>>;

Saved saved(const std::vector<Tensor>& tensors) {
  Saved copies;
  for (const Tensor& tensor : tensors) copies.emplace_back(tensor, tensor.clone());
  return copies;
}

void put_back(const Saved& copies) {
  finish_pending_work();
  for (const auto& [tensor, copy] : copies) copy_elements(tensor, copy);
}

// Timing new kernels for one run would cost more than it saves.
ExecutionOptions unfused_by_rule() {
  ExecutionOptions options = execution();
  options.fuse = false;
  options.deterministic = true;
  return options;
}

}  // namespace

Trial::Trial(const Module& model, bool in_fp32)
    : model_(whole_state_of(model, "examining a batch")),
      gradients_(saved({model_.gradients, model_.reached})),
      others_(saved({model_.staged, model_.committed, model_.draws.counter, model_.fp8->amaxes})),
      unfused_(unfused_by_rule()),
      in_fp32_(everything_in_fp32(), in_fp32),
      step_is_open_(model_.step_is_open, model_.step_is_open),
      loss_(model),
      overflows_(model_.device()) {
  model_.clear_gradients();
}

void Trial::rewind() const { put_back(others_); }

Trial::~Trial() noexcept(false) {
  try {
    put_back(gradients_);
    rewind();
  } catch (const MachineError&) {
    if (std::uncaught_exceptions() == 0) throw;
  }
}

void scaled_backward(const Tensor& loss, float scale) {
  require(loss.numel() == 1, "the loss must be a scalar, not {}", loss.shape());
  backward(loss, Tensor::full(loss.shape(), scale, loss.dtype(), loss.device()));
}

}  // namespace mezzo
