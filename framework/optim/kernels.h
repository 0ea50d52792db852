#pragma once

#include "mezzo/framework/module/model_state.h"
#include "mezzo/framework/optim/slot_rule.h"
#include "mezzo/framework/tensor/kernels.h"
#include "mezzo/framework/tensor/pass.h"

namespace mezzo {

// Either the loss or the seed may be left for another time.
struct LossNote {
  MEZZO_PORTABLE void at(int64_t) const {
    const float share = weight != nullptr ? *weight : 1;
    if (loss != nullptr) state->window.loss += *loss * share;
    if (seed == nullptr) return;
    draws->next = first_draw_of_next_batch(draws->next);
    if (of_last_backward.was_raised()) state->window.backward_overflows = 1;
    *seed = note_batch(*state, share, of_forward.was_raised());
  }

  StepState* state;
  const float* loss;
  const float* weight;
  OverflowQuery of_forward;
  OverflowQuery of_last_backward;
  DrawCounter* draws;
  float* seed;
  int64_t size = 1;
};

// Ranks average the change in a buffer, so that one which did not change keeps every bit.
constexpr void exchange_change(float& staged, float committed, float& total, bool back) {
  if (back) staged = total == 0 ? committed : committed + total;
  if (!back) total = staged == committed ? 0 : staged - committed;
}

// One step's memory.
struct StepMemory {
  MEZZO_PORTABLE void note_backward_overflow() const {
    if (of_last_backward.was_raised()) state->window.backward_overflows = 1;
  }

  // An update far below FP32's largest numbers is lost in their rounding, so nearly no step has to try it first.
  MEZZO_PORTABLE bool may_overflow(const StepState& decided) const {
    return decided.decision.update &&
           (limits.largest_decay > 1 || limits.largest_rate * decided.largest_norm >= 0x1p70F);
  }

  // gradient_at(slot, i) gives an element, still scaled.
  template <class Read>
  MEZZO_PORTABLE bool update_overflows(int64_t block, const Decision& decision, Read gradient_at) const {
    const int32_t slot = slots.slot_of_block[block];
    if (slot < 0) return false;
    const SlotStep own = slots.plans[slot].step_for(decision, slots.is_reached(slot), slots.counts[slot]);
    float taints = 0;
    for (int64_t i = block * ModelState::kBlock; own.is_fused() && i < (block + 1) * ModelState::kBlock; ++i) {
      float values[] = {masters[i], first[i], own.kind == UpdateRule::Kind::kAdamW ? second[i] : 0};
      own.move(decision.true_gradient(gradient_at(slot, i)), values[0], values[1], values[2]);
      taints += taint(values[0]) + taint(values[1]) + taint(values[2]);
    }
    return taints != 0;
  }

  // For decide_step() and commit_step() on a part of the row, of which alone there are moments.
  StepMemory within(int64_t begin, int64_t end) const {
    StepMemory part = *this;
    part.weight_count = end - begin;
    part.slots.slot_of_block += begin / ModelState::kBlock;
    for (float** row : {&part.masters, &part.gradients, &part.average}) {
      if (*row != nullptr) *row += begin;
    }
    return part;
  }

  // `decided` is a copy of the state that decide() has run on.
  MEZZO_PORTABLE void publish(StepState& decided, int32_t faint_parameters, bool dry) const {
    if (dry) {
      state->decision = decided.decision;
      return;
    }
    if (decided.decision.update) {
      decided.status.lr = static_cast<float>(slots.plans[slots.count].group.at(decided.decision.earlier_updates));
      decided.status.faint_parameters = faint_parameters;
    }
    *state = decided;
    draws->end_step(decided.decision.is_void, first_draw_of(decided.status.steps));
  }

  // Ranks average the buffers, then which parameters were reached, and the window.
  constexpr int64_t shared_count() const { return buffer_count + slots.count + sizeof(Window) / sizeof(float); }
  MEZZO_PORTABLE void exchange(float* totals, int64_t i, bool back) const {
    if (i < buffer_count) return exchange_change(staged[i], committed[i], totals[i], back);
    Window& window = state->window;
    float* const of_window[] = {&window.loss, &window.weight, &window.forward_overflows, &window.backward_overflows};
    const int64_t place = i - buffer_count;
    float& own = place < slots.count ? slots.reached[place] : *of_window[place - slots.count];
    if (!back && &own == &window.backward_overflows) note_backward_overflow();
    back ? own = totals[i] : totals[i] = own;
  }

  StepState* state;
  SlotTables slots;
  StepLimits limits;
  OverflowQuery of_last_backward;

  int64_t weight_count;
  float* masters;
  float* gradients;  // may be null if there are terms
  float* first;
  float* second;
  float* average;
  int64_t buffer_count;
  float* staged;
  float* committed;
  DrawCounter* draws;
  const void* terms = nullptr;  // optional: the result of list_terms()
};

// For each parameter, what is yet to be added to its gradient. Two are enough for a table that is also a layer's
// weight.
using GradientTerms = std::vector<std::vector<Accumulation>>;
inline constexpr size_t kMostGradientTerms = 2;
// A table by which scan and commit add them as they read. It marks their parameters as reached.
Tensor list_terms(Cuda, const GradientTerms& terms, const Tensor& reached);

struct ExchangePass {
  MEZZO_PORTABLE void at(int64_t i) const { step.exchange(totals, i, back); }

  StepMemory step;
  float* totals;
  bool back;
  int64_t size = step.shared_count();
};

struct RetunePass {
  constexpr void at(int64_t i) const {
    if (plans[i].group_index != group) return;
    plans[i].group.rate = settings.lr;
    SlotStep& step = plans[i].fixed;
    step.weight_decay = settings.weight_decay;
    step.beta1 = settings.beta1;
    step.beta2 = settings.beta2;
    step.epsilon = settings.epsilon;
  }

  SlotPlan* plans;
  int32_t group;
  GroupSettings settings;
  int64_t size;
};

// With a sharded optimizer.
struct ShardPass {
  enum class Kind : uint8_t {
    kTell,   // after a dry decision, `values` gets whether this rank's part of the update would overflow
    kHear,   // their mean spoils the step on every rank
    kClear,  // `values` are the gradients, of which the commit has cleared only this rank's
  };

  constexpr void at(int64_t i) const {
    if (kind == Kind::kTell) *values = state->bad_update || state->decision.overflow == Overflow::kUpdate ? 1 : 0;
    if (kind == Kind::kHear) state->bad_update = *values != 0;
    if (kind == Kind::kClear && slot_of_block[i / ModelState::kBlock] >= 0) values[i] = 0;
  }

  Kind kind;
  StepState* state;
  float* values;
  const int32_t* slot_of_block = nullptr;
  int64_t size = 1;
};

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

// Over the buffers of a model whose step it is not, or over those that have an average.
struct BufferPass {
  enum class Kind : uint8_t {
    kVet,
    kToChanges,  // `other` gets them, for ranks to average
    kFromChanges,
    kSettle,  // as the step was decided
    kRollBackIfSkipped,
    kFollow,  // `other` is their average
  };

  MEZZO_PORTABLE void at(int64_t i) const {
    const Decision& decision = state->decision;
    if (kind == Kind::kVet) {
      if (taint_of_change(staged[i], committed[i]) != 0) state->window.forward_overflows = 1;
    } else if (kind <= Kind::kFromChanges) {
      exchange_change(staged[i], committed[i], other[i], kind == Kind::kFromChanges);
    } else if (!decision.update) {
      if (kind != Kind::kFollow) staged[i] = committed[i];
    } else if (kind == Kind::kSettle) {
      committed[i] = staged[i];
    } else if (kind == Kind::kFollow) {
      const float share = fminf(static_cast<float>(rate.at(decision.earlier_updates)), 1);
      const float followed = other[i] + share * (staged[i] - other[i]);
      other[i] = decision.earlier_updates == 0 || !is_finite(followed) ? staged[i] : followed;
    }
  }

  Kind kind;
  StepState* state;
  int64_t size;
  float* staged;
  float* committed;
  float* other;
  GroupRate rate;
};

// For draws other than the model's own: at a backward pass or, with a state, after its decision.
struct DrawsPass {
  constexpr void at(int64_t) const {
    if (state != nullptr) return draws->end_step(state->decision.is_void);
    draws->next = first_draw_of_next_batch(draws->next);
  }

  DrawCounter* draws;
  const StepState* state;
  int64_t size = 1;
};

// What one optimizer takes over from another.
struct PartnerPass {
  enum class Kind : uint8_t {
    kFollow,    // it pauses and resumes with the other
    kWait,      // it pauses with the other
    kOverflow,  // from the other's dry decision
  };

  constexpr void at(int64_t) const {
    const bool is_held = other->status.paused || other->status.halted;
    if (kind == Kind::kFollow) state->follows = true;
    if (kind != Kind::kOverflow) state->status.paused = is_held || (kind == Kind::kWait && state->status.paused);
    // Forward's is the cause of any other, and an update's matters only if nothing came before it.
    const auto rank = [](Overflow overflow) {
      return overflow == Overflow::kForward ? 3 : overflow == Overflow::kBackward ? 2 : overflow != Overflow::kNone;
    };
    if (kind == Kind::kOverflow && rank(other->decision.overflow) > rank(state->of_partners))
      state->of_partners = other->decision.overflow;
  }

  Kind kind;
  StepState* state;
  const StepState* other;
  int64_t size = 1;
};

}  // namespace mezzo
