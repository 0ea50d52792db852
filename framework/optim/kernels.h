#pragma once

#include "mezzo/framework/module/model_state.h"
#include "mezzo/framework/optim/slot_rule.h"
#include "mezzo/framework/tensor/kernels.h"

namespace mezzo {

// Either the loss or the seed may be left for another time.
struct LossNote {
  MEZZO_PORTABLE void apply() const {
    const float share = weight != nullptr ? *weight : 1;
    if (loss != nullptr) state->window.loss += *loss * share;
    if (seed != nullptr) *seed = note_batch(*state, share, flag.was_raised(first_stamp), *draws);
  }

  StepState* state;
  const float* loss;
  const float* weight;
  OverflowFlag flag;
  uint64_t first_stamp;
  uint64_t* draws;
  float* seed;
};
void seed_backward(Cpu, const LossNote& note);
void seed_backward(Cuda, const LossNote& note);

// One step's memory.
struct StepMemory {
  MEZZO_PORTABLE void note_backward_overflow() const {
    if (flag.was_raised(first_stamp)) state->window.backward_overflows = 1;
  }

  // `decided` is a copy of the state that decide() has run on.
  MEZZO_PORTABLE void publish(StepState& decided, int32_t faint_parameters, bool dry) const {
    if (dry) {
      state->decision = decided.decision;
      return;
    }
    if (decided.decision.update) {
      decided.status.lr = static_cast<float>(first_group.at(decided.decision.earlier_updates));
      decided.status.faint_parameters = faint_parameters;
    }
    *state = decided;
    *draws = first_draw_of(decided.status.steps);
  }

  // Ranks average the change in each buffer, so that one which did not change keeps every bit; then which parameters
  // were reached, and the window.
  constexpr int64_t shared_count() const { return buffer_count + slots.count + sizeof(Window) / sizeof(float); }
  MEZZO_PORTABLE void exchange(float* totals, int64_t i, bool back) const {
    if (i < buffer_count) {
      if (back) staged[i] = totals[i] == 0 ? committed[i] : committed[i] + totals[i];
      if (!back) totals[i] = staged[i] == committed[i] ? 0 : staged[i] - committed[i];
      return;
    }
    Window& window = state->window;
    float* const of_window[] = {&window.loss, &window.weight, &window.forward_overflows, &window.backward_overflows};
    const int64_t place = i - buffer_count;
    float& own = place < slots.count ? slots.reached[place] : *of_window[place - slots.count];
    if (!back && &own == &window.backward_overflows) note_backward_overflow();
    back ? own = totals[i] : totals[i] = own;
  }

  StepState* state;
  SlotTables slots;
  GroupRate first_group;
  StepLimits limits;
  OverflowFlag flag;
  uint64_t first_stamp;

  int64_t weight_count;
  float* masters;
  float* gradients;
  float* first;
  float* second;
  float* average;
  int64_t buffer_count;
  float* staged;
  float* committed;
  uint64_t* draws;
  const void* terms = nullptr;  // optional: the result of list_terms()
};

// For each parameter, what is yet to be added to its gradient. Two are enough for a table that is also a layer's
// weight.
using GradientTerms = std::vector<std::vector<Accumulation>>;
inline constexpr size_t kMostGradientTerms = 2;
// A table by which scan and commit add them as they read. It marks their parameters as reached.
Tensor list_terms(Cuda, const GradientTerms& terms, const Tensor& reached);

void exchange_totals(Cpu, const StepMemory& step, const Tensor& totals, bool back);
void exchange_totals(Cuda, const StepMemory& step, const Tensor& totals, bool back);

// Reads the gradients and the staged buffers. Returns some Scans, which are yet to be added.
Tensor scan_step(Cpu, const StepMemory& step, Device device);
Tensor scan_step(Cuda, const StepMemory& step, Device device);

// Decides, and plans each slot's step. A dry run leaves the state as it was but for the decision.
void decide_step(Cpu, const StepMemory& step, const Tensor& scans, bool dry);
void decide_step(Cuda, const StepMemory& step, const Tensor& scans, bool dry);

// Updates or rolls back, and leaves the gradients zero. It rounds only the low-precision copies.
void commit_step(Cpu, const StepMemory& step, const Tensor& low_copies);
void commit_step(Cuda, const StepMemory& step, const Tensor& low_copies);

// For a composed rule: one elementwise pass over a tensor of one parameter.
struct SlotPass {
  enum class Kind : uint8_t {
    kUnscale,  // `to` gets the true gradient, and the two scalars are filled in
    kVet,      // a value of `from` that is not finite makes the step a bad update
    kAdopt,    // `to` gets `from`, if the step moves this parameter
  };

  MEZZO_PORTABLE void at(int64_t i) const {
    if (kind == Kind::kUnscale) {
      to[i] = step->moves ? state->decision.true_gradient(from[i]) : 0;
      if (i == 0) *lr = step->lr, *count = step->count;
    } else if (step->moves) {
      if (kind == Kind::kAdopt) to[i] = from[i];
      if (kind == Kind::kVet && !is_finite(from[i])) state->bad_update = true;
    }
  }

  Kind kind;
  StepState* state;
  const SlotStep* step;
  int64_t size;
  const float* from;
  float* to;
  float* lr;
  float* count;
};
void pass_over_slot(Cpu, const SlotPass& pass);
void pass_over_slot(Cuda, const SlotPass& pass);

// Before the decision, it looks for a scale that failed. After it, it moves the scales on and clears the amaxes.
struct Fp8Pass {
  MEZZO_PORTABLE void at(int64_t i) const {
    const Fp8Format format = format_of(static_cast<Fp8Tensor>(i % kFp8TensorsPerSite));
    if (!is_decided) {
      if (scales[i].fails(amaxes[i], format)) state->bad_fp8_scale = true;
      return;
    }
    if (state->decision.update) scales[i].follow(amaxes[i], format);
    if (state->decision.gives_up_fp8_scales) scales[i].give_up(amaxes[i], format);
    amaxes[i] = {};
  }

  bool is_decided;
  StepState* state;
  int64_t size;
  Fp8Scale* scales;
  Fp8Amax* amaxes;
};
void pass_over_scales(Cpu, const Fp8Pass& pass);
void pass_over_scales(Cuda, const Fp8Pass& pass);

}  // namespace mezzo
