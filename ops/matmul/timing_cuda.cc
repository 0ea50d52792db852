#include "mezzo/ops/matmul/timing_cuda.h"

#include <fmt/format.h>

#include <algorithm>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/device/context_cuda.h"
#include "mezzo/framework/runtime/device/plan_cache.h"

namespace mezzo {

void plan_library_call(std::string_view library, const std::vector<Tensor>& operands) {
  for (const Tensor& operand : operands) {
    if (operand.defined()) operand.data<const void>();
  }
  plan_launch({library});
}

size_t fastest_of(const std::string& problem, double flops, const std::vector<GemmWay>& ways) {
  if (ways.size() == 1 || !may_time_kernels()) return 0;
  const PlanCache cache;
  const std::string key = fmt::format("{}, {} SMs, CUDA {}, {} ways: {}", cuda_context().gpu.name,
                                      cuda_context().sm_count, CUDART_VERSION, ways.size(), problem);
  const std::optional<std::string> entry = cache.find(key);
  for (size_t i = 0; i < ways.size(); ++i) {
    if (entry == std::to_string(i)) return i;
  }
  std::vector<std::function<void()>> runs;
  std::ranges::transform(ways, std::back_inserter(runs), &GemmWay::run);
  std::vector<double> times = relative_times(runs);
  // More traffic draws more power, which holds down the clock of a long step but not of a trial.
  constexpr double kHeatingFlops = 5e10;
  constexpr double kCostOfTiles[] = {1, 1.03, 1.06};
  for (size_t i = 0; i < ways.size() && flops >= kHeatingFlops; ++i)
    times[i] *= kCostOfTiles[static_cast<int>(ways[i].tiles)];
  const auto winner = static_cast<size_t>(std::ranges::min_element(times) - times.begin());
  cache.store(key, std::to_string(winner));
  return winner;
}

}  // namespace mezzo
