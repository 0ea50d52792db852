// The arithmetic of the transaction, which both back ends share.

#pragma once

#include <cmath>
#include <numbers>

#include "mezzo/framework/optim/optimizer.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/tensor/draws.h"

namespace mezzo {

// What has come in since the last step. All are floats, so that ranks can average them.
struct Window {
  float loss = 0;
  float weight = 0;  // of the micro-batches
  float forward_overflows = 0;
  float backward_overflows = 0;
};

struct Decision {
  bool update = false;
  int64_t earlier_updates = 0;
  // Two factors, because their product can be too small for FP32.
  float inverse_scale = 0;
  float gradient_factor = 0;  // takes the mean over micro-batches, and clips
  bool gives_up_fp8_scales = false;
  Overflow overflow = Overflow::kNone;
  bool is_void = false;  // the optimizer has paused or halted

  constexpr float true_gradient(float scaled) const { return scaled * inverse_scale * gradient_factor; }
};

// The optimizer's scalars, in device memory.
struct StepState {
  StepStatus status;
  alignas(16) LossScaler scaler;  // so that its scale can be a tensor
  Overflow pause_after = Overflow::kNone;
  Window window;
  bool bad_update = false;
  bool bad_fp8_scale = false;
  // In a step of several optimizers: the worst that any has found, and whether another's loss scale was used.
  Overflow of_partners = Overflow::kNone;
  bool follows = false;
  float largest_norm = 1;  // of a clipped gradient so far
  Decision decision;
};

struct StepLimits {
  float clip_norm;
  LossScaleOptions loss_scale;
  // Over all parameters and steps.
  float largest_rate = 0;
  float largest_decay = 0;  // times the rate
};

inline constexpr float kBlowUpFactor = 10;

// A loss above this has blown up. It is infinite until the first update.
MEZZO_PORTABLE float loss_limit(const StepStatus& status) {
  return status.first_loss == 0 ? INFINITY : kBlowUpFactor * fmaxf(fabsf(status.first_loss), 1);
}

// So many high losses in a row may be those of outliers.
inline constexpr int32_t kOutliers = 2;

MEZZO_PORTABLE int32_t high_updates_after(const StepStatus& status, float loss) {
  constexpr int32_t kUpdatesToRecover = 32;
  const int32_t before = status.high_updates;
  if (loss > loss_limit(status)) return before < kOutliers ? before + 1 : kOutliers + kUpdatesToRecover;
  if (before <= kOutliers) return 0;
  return loss <= loss_limit(status) / kBlowUpFactor ? before - 1 : before;
}

// From this many among the last 32 on, the host sees each skipped step.
inline constexpr int kManySkips = 16;

// What a pass over the gradients and buffers finds.
struct Scan {
  double gradient_squares;
  float buffers_taint;
};

// Counts a micro-batch, and returns the seed of its backward pass.
MEZZO_PORTABLE float note_batch(StepState& state, float weight, bool overflowed) {
  state.window.weight += weight;
  if (overflowed || weight < 0) state.window.forward_overflows = 1;
  return state.scaler.scale * weight;
}

// A buffer may hold a mask's -inf for good. Only a change to inf or NaN counts.
MEZZO_PORTABLE float taint_of_change(float staged, float committed) { return staged == committed ? 0 : taint(staged); }

MEZZO_PORTABLE Overflow overflow_of(const StepState& state, const Scan& scan, double clipped_norm) {
  const Window& window = state.window;
  if (taint(window.loss) + scan.buffers_taint + window.forward_overflows != 0) return Overflow::kForward;
  // Adam could not square a larger one.
  if (!(clipped_norm < 0x1p64) || window.backward_overflows != 0) return Overflow::kBackward;
  if (state.bad_fp8_scale) return Overflow::kFp8Scale;
  return state.bad_update ? Overflow::kUpdate : Overflow::kNone;
}

// The one place where a step is committed or skipped.
MEZZO_PORTABLE void decide(StepState& state, const StepLimits& limits, const Scan& scan) {
  StepStatus& status = state.status;
  const double share = state.window.weight > 0 ? 1 / static_cast<double>(state.window.weight) : 0;
  const auto loss = static_cast<float>(state.window.loss * share);
  const double norm = std::sqrt(scan.gradient_squares) * share;
  const double clip = limits.clip_norm > 0 && norm > limits.clip_norm ? limits.clip_norm / norm : 1.0;
  const Overflow own = overflow_of(state, scan, norm * clip);
  const Overflow overflow = state.decision.overflow = state.of_partners != Overflow::kNone ? state.of_partners : own;
  const bool follows = std::exchange(state.follows, false);
  state.of_partners = Overflow::kNone;
  state.window = {};
  state.bad_update = state.bad_fp8_scale = state.decision.update = state.decision.gives_up_fp8_scales = false;
  state.decision.is_void = status.halted || status.paused;
  if (state.decision.is_void) return;

  status.loss = loss;
  status.last_loss_scale = state.scaler.scale;
  status.gradient_norm = static_cast<float>(norm);
  status.overflow = overflow;
  if (overflow == Overflow::kNone) {
    state.decision = {true, status.updates(), 1 / state.scaler.scale, static_cast<float>(clip * share)};
    state.largest_norm = fmaxf(state.largest_norm, static_cast<float>(norm * clip));
    if (status.first_loss == 0) status.first_loss = loss;
    status.high_updates = high_updates_after(status, loss);
    status.loss_total += loss;
    status.skips_in_a_row = 0;
  } else {
    state.decision.gives_up_fp8_scales = overflow == Overflow::kFp8Scale;
    ++status.skipped_steps;
    ++status.skips_in_a_row;
    status.last_skipped_step = status.steps + 1;
  }
  ++status.steps;
  status.recent_skips = status.recent_skips << 1 | (overflow != Overflow::kNone ? 1 : 0);
  if (follows) return;

  const int32_t futile_before = state.scaler.futile_skips;
  if (overflow > Overflow::kBackward) {
    state.scaler.stall();
  } else {
    state.scaler.advance(limits.loss_scale, overflow == Overflow::kBackward);
  }
  status.loss_scale = state.scaler.scale;
  int recent = 0;
  for (uint32_t skips = status.recent_skips; skips != 0; skips &= skips - 1) ++recent;
  status.halted = state.scaler.futile_skips >= limits.loss_scale.patience;
  status.paused = state.pause_after != Overflow::kNone &&
                  (overflow >= state.pause_after || state.scaler.futile_skips > futile_before ||
                   (overflow != Overflow::kNone && recent >= kManySkips));
}

}  // namespace mezzo
