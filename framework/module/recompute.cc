// A module that keeps no tape, and runs again in backward.

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/module/model_state.h"

namespace mezzo {

Tensor Module::run_for_recomputation(const Tensor& x, const std::function<Tensor(const Tensor&)>& work) {
  Context& context = thread_context();
  const WorkLabel label{path(), "recompute"};
  const auto saved = [&](const Tensor& tensor) {
    const Scoped named(context.work, label);
    return copy_of(tensor);
  };
  const auto run = [this, x, work] {
    const Scoped<bool> not_nested(thread_context().may_recompute, false);
    return call([&] { return work(x); });
  };
  if (context.model != state_.get() && context.model_watcher != nullptr) context.model_watcher->on_model(state_);
  state_->open_step();
  const Draws draws{state_->draws.seed, saved(state_->draws.counter)};
  const Tensor buffers_before = buffers().empty() ? Tensor() : saved(state_->staged);
  const uint64_t start = end_of_tape();
  return record_recomputed(run(), start, [=, this, state = state_, options = execution()] {
    Context& later = thread_context();
    const Scoped as_forward(later.work, label);
    {
      const Scoped dated(later.work.recorded_at, start);
      require_unchanged(x);
      for (const NamedTensor& parameter : parameters()) require_unchanged(parameter.tensor);
    }
    const ExecutionScope as_before(options);
    const Scoped<bool> recording(later.recording, true);
    const Scoped<bool> recomputing(later.recomputing, true);
    const Scoped<const Draws*> same_draws(later.draws, &draws);
    if (!buffers_before.defined()) return run();
    const Tensor buffers_now = copy_of(state->staged);
    copy_elements(state->staged, buffers_before);
    Tensor output = run();
    finish_pending_work();
    copy_elements(state->staged, buffers_now);
    return output;
  });
}

}  // namespace mezzo
