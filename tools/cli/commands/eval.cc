#include <fmt/format.h>

#include <algorithm>

#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/tools/cli/commands/commands.h"

namespace mezzo {
namespace {

std::vector<Record> class_records(const Assessment& assessment) {
  std::vector<Record> records;
  for (const ClassScore& score : assessment.evaluation.classes) {
    Record& record = records.emplace_back(Record{{"class", assessment.classes[records.size()]},
                                                 {"images", score.images},
                                                 {"precision", score.precision()},
                                                 {"recall", score.recall()}});
    if (assessment.images.is_multi_label()) record.emplace_back("average_precision", score.average_precision);
  }
  return records;
}

// With a few classes, each row goes on with its row of the confusion matrix. With many, only the worst are shown.
std::string class_table(const Assessment& assessment, const std::vector<std::vector<int64_t>>& confusion) {
  constexpr size_t kMaxRows = 30;
  constexpr size_t kMaxColumns = 12;
  const std::vector<ClassScore>& scores = assessment.evaluation.classes;
  std::vector<size_t> rows;
  for (size_t i = 0; i < scores.size(); ++i) {
    if (scores[i].images > 0 || scores.size() <= kMaxRows) rows.push_back(i);
  }
  const bool is_cut = rows.size() > kMaxRows;
  if (is_cut) {
    std::ranges::stable_sort(rows, {}, [&](size_t i) { return scores[i].recall(); });
    rows.erase(rows.begin() + kMaxRows, rows.end());
  }

  const size_t columns = confusion.size() <= kMaxColumns ? confusion.size() : 0;
  const auto percent = [](double value) { return std::isfinite(value) ? fmt::format("{:.1f}%", value) : "-"; };
  std::string table = fmt::format("{:<29} {:>7} {:>9} {:>7}{}", is_cut ? "Classes of the lowest recall" : "Class",
                                  "Images", "Precision", "Recall", columns > 0 ? "  Taken for" : "");
  for (size_t guess = 0; guess < columns; ++guess) table += fmt::format("{:>{}}", guess, guess == 0 ? 2 : 6);
  for (const size_t i : rows) {
    table += fmt::format("\n{:>4} {:<24.24} {:>7} {:>9} {:>7}{}", i, assessment.classes[i], scores[i].images,
                         percent(scores[i].precision()), percent(scores[i].recall()), columns > 0 ? "       " : "");
    for (size_t guess = 0; guess < columns; ++guess) table += fmt::format("{:>6}", confusion[i][guess]);
  }
  return table;
}

}  // namespace

void eval_command(const CliRequest& request, Console& console) {
  const TrainedModel trained(request.checkpoint, RunConfig({request.run}), Wording::kCommandLine, console.notifier());
  const Assessment assessment = trained.assess(request.assessing);
  const Evaluation& result = assessment.evaluation;
  if (assessment.blame) console.notice("The loss is not finite: " + assessment.blame->message(Wording::kCommandLine));
  report_widening(result, console);
  const std::vector<std::vector<int64_t>> confusion = assessment.confusion();
  if (!console.json) console.notice(class_table(assessment, confusion));
  report_classes_never_right(result, assessment.classes, console);
  if (!request.csv.empty()) write_file(request.csv, {assessment.csv()});
  if (!request.html.empty()) write_file(request.html, {trained.page_of(assessment)});

  Record record{{"top1", result.top1},
                {"loss", result.loss},
                {"images", result.images},
                {"skipped_files", std::ssize(assessment.skipped)},
                {"widened_batches", result.widened_batches},
                {"top5", result.top5},
                {"balanced_accuracy", result.balanced_accuracy},
                {"per_class", class_records(assessment)},
                {"confusion", confusion}};
  if (assessment.images.is_multi_label()) record.emplace_back("mean_ap", result.mean_ap);
  if (!console.json)
    console.notice(fmt::format("Balanced accuracy {:.2f}%{}", result.balanced_accuracy,
                               std::isfinite(result.top5) ? fmt::format(", top-5 {:.2f}%", result.top5) : ""));
  console.result(record, fmt::format("{}, loss {:.4f}, on {} images of {}", describe_accuracy(result), result.loss,
                                     result.images, assessment.data));
}

}  // namespace mezzo
