#include <algorithm>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/tools/cli/commands/commands.h"
#include "mezzo/vision/outputs.h"

namespace mezzo {
namespace {

std::vector<std::string> files_to_classify(const CliRequest& request, Console& console) {
  std::vector<std::string> files;
  for (const std::string& path : request.images) {
    std::error_code named_when_read;
    const std::vector found = std::filesystem::is_directory(path, named_when_read)
                                  ? images_in(path, {.on_notice = console.notifier()})
                                  : std::vector{path};
    require(!found.empty(), "{}: there is no picture in that folder", path);
    files.insert(files.end(), found.begin(), found.end());
  }
  if (request.features.empty()) return files;
  check_output(request.features, {request.checkpoint}, OutputKind::kFeatures);
  size_t bytes = 0;
  for (const std::string& file : files) bytes += file.size();
  require(bytes <= Predictions::kMaxBytesOfNames,
          "--features: the files' names may take at most 24 MiB; take them in parts");
  return files;
}

void print_classification(const Classification& result, const ModelCard& card, int64_t top_k, Console& console) {
  if (top_k == 0)
    top_k = card.multi_label ? std::ranges::count_if(result.probabilities, [](float each) { return each > 0.5F; }) : 1;
  std::vector<Record> top;
  std::string line = printable(result.file);
  for (const int64_t index : result.top(std::max<int64_t>(top_k, 1))) {
    top.push_back({{"class", card.classes[index]}, {"index", index}, {"probability", result.probabilities[index]}});
    line += fmt::format("\t{}\t{:.4f}", printable(card.classes[index]), result.probabilities[index]);
  }
  console.result(
      top.empty()
          ? Record{{"file", result.file}}
          : Record{{"file", result.file}, {"class", result.name}, {"probability", result.probability}, {"top", top}},
      line);
}

}  // namespace

void predict_command(const CliRequest& request, Console& console) {
  constexpr int64_t kColumnsOfSeveralLabels = 10;
  const std::vector<std::string> files = files_to_classify(request, console);
  const TrainedModel trained(request.checkpoint, RunConfig({request.run}), Wording::kCommandLine, console.notifier());
  const ModelCard& card = trained.card();
  Predictions predictions(card.classes, request.top_k > 0  ? request.top_k
                                        : card.multi_label ? kColumnsOfSeveralLabels
                                                           : 1);
  std::vector<std::string> unreadable;
  int64_t done = 0;
  int64_t widened = 0;
  const auto use = [&](const Classification& result) {
    widened += result.widened ? 1 : 0;
    print_classification(result, card, request.top_k, console);
    if (!request.csv.empty() || !request.features.empty()) predictions.add(result);
    console.progress(++done + std::ssize(unreadable), std::ssize(files));
  };
  trained.classify(files, use,
                   {!request.features.empty(), [&](const std::string& cause) { unreadable.push_back(cause); }});
  if (!request.csv.empty()) predictions.write_csv(request.csv);
  if (!request.features.empty()) predictions.write_features(request.features);
  if (widened > 0)
    console.notice(fmt::format("The pass overflowed for {} of {} files, and ran again in FP32", widened, done));
  for (const std::string& cause : unreadable) console.notice(cause);
  require(unreadable.empty() || request.run.skip_bad_files(), "{} of {} files could not be read", unreadable.size(),
          files.size());
}

}  // namespace mezzo
