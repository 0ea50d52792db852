#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/tools/cli/commands/commands.h"

namespace mezzo {

void predict_command(const Request& request, Console& console) {
  const TrainedModel trained(request.checkpoint, RunConfig({request.run}), Wording::kCommandLine);
  ImageSet images{.labels = std::vector<int32_t>(request.images.size()), .files = request.images};
  const std::vector<std::string> unreadable = remove_unreadable(images);
  int64_t widened = 0;
  trained.classify(images.files, [&](const Classification& result) {
    widened += result.widened ? 1 : 0;
    console.result({{"file", result.file}, {"class", result.name}, {"probability", result.probability}},
                   fmt::format("{}\t{}\t{:.4f}", printable(result.file), printable(result.name), result.probability));
  });
  if (widened > 0)
    console.notice(
        fmt::format("The pass overflowed for {} of {} files, and ran again in FP32", widened, images.size()));
  for (const std::string& cause : unreadable) console.notice(cause);
  require(unreadable.empty() || request.run.skip_bad_files(), "{} of {} files could not be read", unreadable.size(),
          request.images.size());
}

}  // namespace mezzo
