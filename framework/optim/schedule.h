#pragma once

#include <cstdint>
#include <functional>
#include <vector>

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

// The share of a group's rate that each update gets: by a Schedule, or by any function.
class RateCurve {
 public:
  RateCurve(const Schedule& schedule = {});
  RateCurve(Decay decay, int64_t warmup_steps, int64_t total_steps)
      : RateCurve(Schedule{decay, warmup_steps, total_steps}) {}
  // `share` is called now, for each update from 0 up to `updates`, because the device cannot ask the host. Later
  // updates keep the last value.
  RateCurve(int64_t updates, const std::function<double(int64_t update)>& share);

  const Schedule& schedule() const { return schedule_; }
  // Empty for a Schedule.
  const std::vector<float>& table() const { return table_; }

 private:
  Schedule schedule_;
  std::vector<float> table_;
};

}  // namespace mezzo
