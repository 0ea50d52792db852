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

  constexpr float true_gradient(float scaled) const { return scaled * inverse_scale * gradient_factor; }
};

// The optimizer's scalars, in device memory.
struct StepState {
  StepStatus status;
  LossScaler scaler;
  Overflow pause_after = Overflow::kNone;
  Window window;
  bool bad_update = false;
  bool bad_fp8_scale = false;
  Decision decision;
};

struct StepLimits {
  float clip_norm;
  LossScaleOptions loss_scale;
};

// What a pass over the gradients and buffers finds.
struct Scan {
  double gradient_squares;
  float buffers_taint;
};

// Counts a micro-batch, and returns the seed of its backward pass.
MEZZO_PORTABLE float note_batch(StepState& state, float weight, bool overflowed, uint64_t& draws) {
  draws = first_draw_of_next_batch(draws);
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
  const Overflow overflow = overflow_of(state, scan, norm * clip);
  state.window = {};
  state.bad_update = state.bad_fp8_scale = state.decision.update = state.decision.gives_up_fp8_scales = false;
  if (status.halted || status.paused) return;

  status.loss = loss;
  status.last_loss_scale = state.scaler.scale;
  status.gradient_norm = static_cast<float>(norm);
  status.overflow = overflow;
  if (overflow == Overflow::kNone) {
    state.decision = {true, status.updates(), 1 / state.scaler.scale, static_cast<float>(clip * share)};
    if (status.first_loss == 0) status.first_loss = loss;
    status.loss_total += loss;
    status.skips_in_a_row = 0;
  } else {
    state.decision.gives_up_fp8_scales = overflow == Overflow::kFp8Scale;
    ++status.skipped_steps;
    ++status.skips_in_a_row;
    status.last_skipped_step = status.steps + 1;
  }
  ++status.steps;

  const int32_t futile_before = state.scaler.futile_skips;
  if (overflow > Overflow::kBackward) {
    state.scaler.stall();
  } else {
    state.scaler.advance(limits.loss_scale, overflow == Overflow::kBackward);
  }
  status.loss_scale = state.scaler.scale;
  status.halted = state.scaler.futile_skips >= limits.loss_scale.patience;
  status.paused = state.pause_after != Overflow::kNone &&
                  (overflow >= state.pause_after || state.scaler.futile_skips > futile_before);
}

}  // namespace mezzo
