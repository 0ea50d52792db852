#include "mezzo/framework/optim/guests.h"

#include <algorithm>

#include "mezzo/framework/runtime/capture/step_notes.h"

namespace mezzo {

BufferPass buffer_pass(BufferPass::Kind kind, StepState* state, const ModelState& model, const Tensor& other) {
  return {kind,
          state,
          model.staged.numel(),
          model.staged.data<float>(),
          model.committed.data<float>(),
          other.defined() ? other.data<float>() : nullptr};
}

Fp8Pass fp8_pass(bool is_decided, StepState* state, const ModelState& model) {
  const Fp8Scales& fp8 = *model.fp8;
  return {is_decided, state, fp8.scales.size(0), fp8.scales.data<Fp8Scale>(), fp8.amaxes.data<Fp8Amax>()};
}

std::vector<std::shared_ptr<ModelState>> Guests::present() const {
  std::vector<std::shared_ptr<ModelState>> models = open_models();
  // One whose own optimizer is about to decide is left to that. A recorded step covers only what runs within it.
  const StepNotes* step = thread_context().step;
  std::erase_if(models, [&](const auto& model) {
    return model.get() == &host_ || model->undecided > 0 || (step != nullptr && model->last_run < step->first_stamp);
  });
  return models;
}

std::vector<std::shared_ptr<ModelState>> Guests::last() const {
  std::vector<std::shared_ptr<ModelState>> models;
  for (const auto& entry : last_) {
    if (auto model = entry.lock()) models.push_back(std::move(model));
  }
  return models;
}

// A guest may be on another device than the optimizer.
template <class Make>
void Guests::run_on(Device device, Make make) const {
  const Tensor state = moved(state_, device);
  run_pass(device, [&] { return make(state.data<StepState>()); });
  if (device != state_.device()) state_.copy_from(state);
}

void Guests::pass_over_draws(const std::vector<std::shared_ptr<ModelState>>& guests, bool is_decided) const {
  std::vector<const Draws*> all = {&thread_draws(state_.device())};
  for (const auto& guest : guests) all.push_back(&guest->draws);
  for (const Draws* draws : all) {
    if (draws->is_used)
      run_on(draws->counter.device(), [&](StepState* state) {
        return DrawsPass{draws->counter.data<DrawCounter>(), is_decided ? state : nullptr};
      });
  }
}

void Guests::note_backward() { pass_over_draws(present(), false); }

void Guests::vet(Reducer* reducer) {
  using Kind = BufferPass::Kind;
  const std::vector<std::shared_ptr<ModelState>> guests = present();
  last_.assign(guests.begin(), guests.end());
  for (const auto& guest : guests) {
    const Device device = guest->device();
    const bool is_shared = reducer != nullptr && device == state_.device();
    if (guest->fp8->in_use) {
      if (is_shared) reducer->average(guest->fp8->amaxes);
      run_on(device, [&](StepState* state) { return fp8_pass(false, state, *guest); });
    }
    if (guest->buffers.empty()) continue;
    if (is_shared) {
      const Tensor changes = empty_like(guest->staged);
      run_pass(device, [&] { return buffer_pass(Kind::kToChanges, state_.data<StepState>(), *guest, changes); });
      reducer->average(changes);
      run_pass(device, [&] { return buffer_pass(Kind::kFromChanges, state_.data<StepState>(), *guest, changes); });
    }
    run_on(device, [&](StepState* state) { return buffer_pass(Kind::kVet, state, *guest); });
  }
}

void Guests::settle() {
  const std::vector<std::shared_ptr<ModelState>> guests = last();
  pass_over_draws(guests, true);
  for (const auto& guest : guests) {
    // As a generator's output is, which its critic's step has used first.
    const bool is_for_a_later_step =
        !guest->buffers.empty() && guest->has_live_output() &&
        std::ranges::any_of(guest->parameters, [](const Slot& slot) { return slot.optimizers > 0; });
    const auto kind = is_for_a_later_step ? BufferPass::Kind::kRollBackIfSkipped : BufferPass::Kind::kSettle;
    if (!guest->buffers.empty())
      run_on(guest->device(), [&](StepState* state) { return buffer_pass(kind, state, *guest); });
    if (guest->fp8->in_use) run_on(guest->device(), [&](StepState* state) { return fp8_pass(true, state, *guest); });
    guest->close_step();
    guest->is_carried = is_for_a_later_step;
  }
}

void Guests::undo() {
  for (const auto& guest : present()) {
    copy_elements(guest->staged, guest->committed);
    guest->close_step();
  }
}

}  // namespace mezzo
