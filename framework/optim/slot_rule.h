// The arithmetic of the updates, which both back ends share.

#pragma once

#include "mezzo/framework/optim/step_rule.h"

namespace mezzo {

// A group's rate and schedule, on the device.
struct GroupRate {
  // For update number `update`, from 0.
  MEZZO_PORTABLE double at(int64_t update) const {
    return rate * (table != nullptr ? table[update < table_size ? update : table_size - 1] : share_of(update));
  }

  MEZZO_PORTABLE double share_of(int64_t update) const {
    if (update < schedule.warmup_steps)
      return static_cast<double>(update + 1) / static_cast<double>(schedule.warmup_steps);
    if (schedule.decay == Decay::kConstant) return 1;
    if (schedule.decay == Decay::kStep) {
      const int64_t drops = update / schedule.step_every;
      return std::pow(static_cast<double>(schedule.step_factor), static_cast<double>(drops));
    }
    if (update >= schedule.total_steps) return 0;
    const double progress = static_cast<double>(update - schedule.warmup_steps) /
                            static_cast<double>(schedule.total_steps - schedule.warmup_steps);
    return schedule.decay == Decay::kLinear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
  }

  float rate = 0;
  Schedule schedule;
  const float* table = nullptr;
  int64_t table_size = 0;
};

// A GPU's correctly rounded root and quotient are subroutines, which would hold up the commit. These are off by two
// units in the last place at most, over all of FP32's range.
MEZZO_PORTABLE float over_root(float numerator, float square, float epsilon) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.f32 %0, %0;" : "+f"(square));
  asm("div.full.f32 %0, %0, %1;" : "+f"(numerator) : "f"(square + epsilon));
  return numerator;
#else
  return numerator / (sqrtf(square) + epsilon);
#endif
}

// All that moving one parameter in one step takes.
struct alignas(16) SlotStep {
  // All in FP32; only the low-precision copy is rounded afterwards.
  MEZZO_PORTABLE void move(float gradient, float& weight, float& first, float& second) const {
    if (kind == UpdateRule::Kind::kAdamW) {
      if (adds_decay_to_gradient) gradient += weight_decay * weight;
      first = beta1 * first + (1 - beta1) * gradient;
      second = beta2 * second + (1 - beta2) * gradient * gradient;
      const float direction = over_root(first * first_correction, second * second_correction, epsilon);
      weight -= lr * (direction + (adds_decay_to_gradient ? 0 : weight_decay) * weight);
    } else {
      gradient += weight_decay * weight;
      first = beta1 * first + gradient;
      weight -= lr * (nesterov ? gradient + beta1 * first : first);
    }
  }

  // A composed rule has written its result by then.
  constexpr bool is_fused() const { return moves && kind != UpdateRule::Kind::kComposed; }
  constexpr float followed(float average, float weight) const { return average + average_rate * (weight - average); }

  UpdateRule::Kind kind = UpdateRule::Kind::kSgd;
  bool nesterov = false;
  bool averaged = false;
  bool moves = false;  // this and the five at the end are for one step
  float beta1 = 0;
  float beta2 = 0;
  float epsilon = 0;
  float weight_decay = 0;
  bool adds_decay_to_gradient = false;
  float lr = 0;
  float first_correction = 1;
  float second_correction = 1;
  float average_rate = 0;
  float count = 0;
};

// What stays the same for a parameter from step to step.
struct SlotPlan {
  MEZZO_PORTABLE SlotStep step_for(const Decision& decision, bool reached, int64_t earlier) const {
    SlotStep step = fixed;
    step.moves = decision.update && reached;
    if (step.averaged) step.average_rate = fminf(static_cast<float>(average.at(decision.earlier_updates)), 1);
    if (!step.moves) return step;
    step.lr = static_cast<float>(group.at(decision.earlier_updates) * lr_factor);
    step.count = static_cast<float>(earlier + 1);
    if (step.kind == UpdateRule::Kind::kAdamW) {
      const auto count = static_cast<double>(earlier + 1);
      step.first_correction = static_cast<float>(1 / (1 - std::pow(static_cast<double>(step.beta1), count)));
      step.second_correction = static_cast<float>(1 / (1 - std::pow(static_cast<double>(step.beta2), count)));
    }
    return step;
  }

  SlotStep fixed;
  GroupRate group;
  GroupRate average;
  float lr_factor = 1;
  bool owned = false;  // by this optimizer
  int32_t group_index = -1;
};

// Some elements of a parameter's gradient, still scaled.
struct GradientSample {
  // FP16 rounds to multiples of 2^-24 down there. A sum of many such roundings stays below this.
  static constexpr float kFaint = 0x1p-10F;

  // In double only where FP32 cannot hold the squares.
  template <int N>
  static MEZZO_PORTABLE GradientSample of(const float* scaled, float inverse_scale) {
    float squares = 0;
    float largest = 0;
    for (int i = 0; i < N; ++i) {
      squares += (scaled[i] * inverse_scale) * (scaled[i] * inverse_scale);
      largest = fmaxf(largest, fabsf(scaled[i]));
    }
    if (is_finite(squares)) return {squares, largest};
    double wide = 0;
    for (int i = 0; i < N; ++i) {
      const double gradient = scaled[i] * inverse_scale;
      wide += gradient * gradient;
    }
    return {wide, largest};
  }

  double squares;
  float largest;
};

// The optimizer's view of the parameters, on the device. All but `slot_of_block` have an entry for each.
struct SlotTables {
  // A gradient that was written by hand counts as reached too.
  MEZZO_PORTABLE void note(int32_t slot, float largest) const {
    uint8_t& seen = sizes[2 * slot + (largest >= GradientSample::kFaint ? 1 : 0)];
    // A large parameter's threads would all store to one byte, which is slow. Most find it set in their cache.
    if (largest > 0 && seen == 0) seen = 1;
  }

  MEZZO_PORTABLE bool is_reached(int64_t slot) const {
    return reached[slot] > 0 || sizes[2 * slot] != 0 || sizes[2 * slot + 1] != 0;
  }

  // Plans the slot's step, and says whether its gradient was faint. A dry run changes nothing else.
  MEZZO_PORTABLE bool plan(int64_t slot, const Decision& decision, bool dry) const {
    const SlotPlan own = plans[slot];
    const bool is_strong = sizes[2 * slot + 1] != 0;
    const int64_t earlier = counts[slot];
    if (!own.owned) return false;
    const SlotStep step = own.step_for(decision, is_reached(slot), earlier);
    steps[slot] = step;
    if (dry) return false;
    if (step.moves) counts[slot] = earlier + 1;
    reached[slot] = 0;
    sizes[2 * slot] = sizes[2 * slot + 1] = 0;
    return step.moves && !is_strong;
  }

  int64_t count;
  const int32_t* slot_of_block;  // -1 where this optimizer does nothing
  const SlotPlan* plans;         // and one more, with the first group's rate
  SlotStep* steps;
  int64_t* counts;
  float* reached;
  uint8_t* sizes;  // two for each: whether the scan met a faint element, and a larger one
};

}  // namespace mezzo
