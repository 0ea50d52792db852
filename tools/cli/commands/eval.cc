#include <fmt/format.h>
#include "mezzo/tools/cli/commands/commands.h"

namespace mezzo {

void eval_command(const Request& request, Console& console) {
  const TrainedModel trained(request.checkpoint, RunConfig({request.run}), Wording::kCommandLine);
  const auto [result, data, skipped, blame] = trained.assess(console.notifier());
  if (blame) console.notice("The loss is not finite: " + blame->message(Wording::kCommandLine));
  report_widening(result, console);
  console.result(
      {{"top1", result.top1},
       {"loss", result.loss},
       {"images", result.images},
       {"skipped_files", std::ssize(skipped)},
       {"widened_batches", result.widened_batches}},
      fmt::format("top-1 {:.2f}%, loss {:.4f}, on {} images of {}", result.top1, result.loss, result.images, data));
}

}  // namespace mezzo
