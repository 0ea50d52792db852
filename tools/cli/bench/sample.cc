#include <algorithm>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/language_model.h"
#include "mezzo/tools/cli/bench/commands.h"
#include "mezzo/tools/cli/commands/workload.h"

namespace mezzo {

void bench_sample_command(CliRequest request, Console& console) {
  constexpr int64_t kTokens = 64;
  if (!request.run.has_model()) request.run.set_model("smollm2_135m");
  if (request.length == 0) request.length = 32;
  request.run.set_batch_size(1);
  const Workload workload(request, {});
  auto* model = dynamic_cast<LanguageModel*>(workload.model.get());
  require(model != nullptr, "--model: {} is no language model", request.run.model());
  std::vector<double> rates;
  for (int trial = 0; trial < 3; ++trial) {
    const double start = seconds_since_start();
    const size_t tokens = model->generate(std::vector<int32_t>(request.length, 1), {kTokens}).size();
    rates.push_back(static_cast<double>(tokens) / (seconds_since_start() - start));
  }
  std::ranges::sort(rates);
  console.result(
      {{"model", request.run.model()}, {"length", request.length}, {"tokens_per_s", rates[1]}},
      fmt::format("{}\n{:.1f} tokens/s, for {} after that prompt", workload.description(), rates[1], kTokens));
}

}  // namespace mezzo
