#include "mezzo/framework/optim/schedule.h"

#include <cmath>

#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {

RateCurve::RateCurve(const Schedule& schedule) : schedule_(schedule) {
  require(schedule.warmup_steps >= 0, "warmup_steps must be 0 or more, not {}", schedule.warmup_steps);
  if (schedule.decay == Decay::kStep) {
    require(schedule.step_every > 0, "a step schedule needs step_every of 1 or more");
    require(schedule.step_factor > 0 && schedule.step_factor <= 1, "step_factor must be above 0 and at most 1, not {}",
            schedule.step_factor);
  } else if (schedule.decay != Decay::kConstant) {
    require(schedule.total_steps >= std::max<int64_t>(schedule.warmup_steps, 1),
            "a linear or cosine schedule needs total_steps of 1 or more, and no fewer than warmup_steps");
  }
}

RateCurve::RateCurve(int64_t updates, const std::function<double(int64_t)>& share) {
  constexpr int64_t kMaxUpdates = 100'000'000;
  require(share && updates >= 1 && updates <= kMaxUpdates, "a schedule needs a function, and 1 to {} updates, not {}",
          kMaxUpdates, updates);
  table_.reserve(updates);
  for (int64_t update = 0; update < updates; ++update) {
    const float value = table_.emplace_back(static_cast<float>(share(update)));
    require(value >= 0 && std::isfinite(value), "a schedule must give 0 or more, and gives {} for update {}", value,
            update);
  }
}

}  // namespace mezzo
