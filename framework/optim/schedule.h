#pragma once

#include <cstdint>

namespace mezzo {

enum class Decay : uint8_t { kConstant, kLinear, kCosine, kStep };

// The learning rate rises linearly over the warm-up, then decays. Steps here are real updates: a skip is not one.
struct Schedule {
  Decay decay = Decay::kConstant;
  int64_t warmup_steps = 0;
  // Linear and cosine decay reach 0 here.
  int64_t total_steps = 0;
  // Step decay multiplies the rate by `step_factor` every `step_every` updates, counted from the start.
  int64_t step_every = 0;
  float step_factor = 0.1F;
};

}  // namespace mezzo
