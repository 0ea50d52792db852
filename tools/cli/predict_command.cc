#include <algorithm>
#include <cmath>
#include <span>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/tools/cli/setup.h"

namespace mezzo {
namespace {

void classify(const ImageSet& images, const TrainedModel& trained, Console& console) {
  Module& model = *trained.model;
  const std::vector<std::string>& classes = trained.card.classes;
  const int64_t batch_size = trained.run.batch_size();
  Loader loader = trained.loader_of(images);
  const NoGrad no_grad;
  for (int64_t first = 0; first < images.size(); first += batch_size) {
    const Batch batch = loader.next();
    const std::vector<float> probabilities = softmax(model(batch.images)).values();
    for (int64_t i = first; i < std::min(first + batch_size, images.size()); ++i) {
      const auto row = std::span(probabilities).subspan((i - first) * classes.size(), classes.size());
      const auto best = std::ranges::max_element(row);
      if (std::isnan(*best)) {
        const std::optional<Blame> blame = find_blame(model, [&] { return sum(model(batch.images)); });
        fail<Diverged>("{}: the model's output is not finite. {}", images.files[i], blame ? blame->message() : "");
      }
      const std::string& name = classes[best - row.begin()];
      console.result({{"file", images.files[i]}, {"class", name}, {"probability", *best}},
                     fmt::format("{}\t{}\t{:.4f}", printable(images.files[i]), printable(name), *best));
    }
  }
}

}  // namespace

void predict_command(const Request& request, Console& console) {
  // Timing kernels would take longer than one pass.
  const ExecutionScope execution({.deterministic = true});
  const TrainedModel trained(request);
  ImageSet images{.labels = std::vector<int32_t>(request.images.size()), .files = request.images};
  const std::vector<std::string> unreadable = remove_unreadable(images);
  if (images.size() > 0) classify(images, trained, console);
  for (const std::string& cause : unreadable) console.notice(cause);
  require(unreadable.empty() || request.run.skip_bad_files(), "{} of {} files could not be read", unreadable.size(),
          request.images.size());
}

}  // namespace mezzo
