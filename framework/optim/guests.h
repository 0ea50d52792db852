#pragma once

#include "mezzo/framework/optim/reducer.h"

namespace mezzo {

// The other models of a step, such as a teacher, or the critic in a generator's step. Their buffers, FP8 scales and
// draws follow the step's decision, and so do the thread's own draws.
class Guests {
 public:
  // `state` holds the optimizer's StepState.
  Guests(const ModelState& host, Tensor state) : host_(host), state_(std::move(state)) {}

  void note_backward();
  // Before the decision. The reducer may be null.
  void vet(Reducer* reducer);
  void settle();
  void undo();

  // Those of the last step.
  std::vector<std::shared_ptr<ModelState>> last() const;

 private:
  std::vector<std::shared_ptr<ModelState>> present() const;
  void pass_over_draws(const std::vector<std::shared_ptr<ModelState>>& guests, bool is_decided) const;
  template <class Make>
  void run_on(Device device, Make make) const;

  const ModelState& host_;
  Tensor state_;
  std::vector<std::weak_ptr<ModelState>> last_;
};

// Call these inside dispatch().
BufferPass buffer_pass(BufferPass::Kind kind, StepState* state, const ModelState& model, const Tensor& other = {});
Fp8Pass fp8_pass(bool is_decided, StepState* state, const ModelState& model);

}  // namespace mezzo
