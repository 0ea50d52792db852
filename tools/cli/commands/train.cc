#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/tools/cli/commands/commands.h"
#include "mezzo/tools/cli/output/numerics_output.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

void report_epoch(const Progress& progress, Console& console) {
  const std::string validation =
      progress.validation.images > 0 ? "  validation " + describe_accuracy(progress.validation) : "";
  console.notice(fmt::format("epoch {}/{}  loss {}{}  scale {:g}  skipped {}  {:.0f} images/s", progress.epoch,
                             progress.total_epochs, describe_loss(progress, 4), validation, progress.status.loss_scale,
                             progress.status.skipped_steps, progress.images_per_second));
  report_widening(progress.validation, console);
  console.log(record_of("epoch", progress));
}

void report_skips(const Skips& skips, Console& console) {
  const std::string which = skips.count == 1 ? fmt::format("step {}", skips.last_step)
                                             : fmt::format("{} steps up to {}", skips.count, skips.last_step);
  console.notice(fmt::format("{} skipped; loss scale now {}{}", which, skips.loss_scale,
                             skips.blame ? ". " + skips.blame->message(Wording::kCommandLine) : ""));
  Record record{{"event", "skip"}, {"step", skips.last_step}, {"count", skips.count}, {"loss_scale", skips.loss_scale}};
  if (const std::optional<Blame>& blame = skips.blame) {
    std::string value = blame->nan ? "nan" : "inf";
    if (blame->cause == Cause::kFp8Scale) value = blame->clipped_share > 0 ? "clipped" : "flushed";
    record.insert(record.end(), {{"layer", blame->layer},
                                 {"op", blame->op},
                                 {"pass", std::string(name_of(blame->pass))},
                                 {"value", value},
                                 {"cause", std::string(name_of(blame->cause))}});
    if (!blame->tensor.empty()) record.emplace_back("tensor", blame->tensor);
    if (!blame->sample.empty()) record.emplace_back("sample", blame->sample);
    if (blame->rank) record.emplace_back("rank", int64_t{*blame->rank});
  }
  console.log(record);
}

void report_numerics(const config::Run& run, const ImageRun& job, int64_t step, const NumericsReport& report,
                     Console& console) {
  const std::string title = fmt::format("Numerics of {} at step {}, on {}", run.model(), step, data_name(run));
  if (!console.json) console.notice(title + '\n' + numerics_table(report));
  console.log(log_numerics(report, step, console));
  job.write("numerics.html", numerics_page(report, title));
}

void announce(const config::Run& run, const ImageRun& job, int ranks, Console& console) {
  const Dataset& data = job.data();
  console.notice(fmt::format("Data: {}; {} training and {} validation images of {}x{}{}, {} classes{}", data_name(run),
                             data.train.size(), data.validation.size(), data.train.height, data.train.width,
                             data.train.resizing.crops_at_random || !data.train.photographs ? ""
                             : run.fit() == config::Fit::pad                                ? ", whole and padded"
                                                                                            : ", whole and stretched",
                             data.classes.size(),
                             data.skipped.empty() ? "" : fmt::format(", {} files skipped", data.skipped.size())));
  if (const ValueRange& range = data.train.range; range.is_set())
    console.notice(fmt::format("In files of over 8 bits, {:g} is black and {:g} is white", range.low, range.high));
  console.notice(fmt::format("Training {} ({} parameters) in {} on {}{}", run.model(), job.model().parameter_count(),
                             name_of(job.model().precision()), describe_device(job.model().device(), run.device()),
                             ranks > 1 ? fmt::format(", as the first of {} ranks", ranks) : ""));
  if (run.out().empty()) console.notice("Nothing will be saved; --out DIR keeps the model");
}

void report_end(const Progress& end, const config::Run& run, const ImageRun& job, int ranks, Console& console) {
  if (end.stopped_early)
    console.notice(fmt::format("Stopped early: the last {} epochs were no better than the best",
                               end.bookmark.epochs_without_gain));
  const std::vector<std::string> never_right = report_classes_never_right(end.validation, job.data().classes, console);
  Record summary = record_of("end", end);
  summary.insert(summary.end(), {{"classes", job.data().classes},
                                 {"skipped_files", std::ssize(job.data().skipped)},
                                 {"model", run.model()},
                                 {"promoted", end.promoted},
                                 {"stopped_early", end.stopped_early},
                                 {"never_right", never_right},
                                 {"ranks", int64_t{ranks}},
                                 {"device", job.model().device().name()},
                                 {"precision", std::string(name_of(job.model().precision()))}});
  std::string best;
  if (end.best) {
    summary.insert(summary.end(), {{run.multi_label() ? "best_mean_ap" : "best_top1", end.best->score},
                                   {"best_step", end.best->step}});
    best = fmt::format("; the best{} was {:.2f}% after {} steps",
                       run.out().empty() ? "" : ", which eval and predict take,", end.best->score, end.best->step);
  }
  console.result(summary, fmt::format("{} after {} steps ({} skipped) in {:.1f} s{}", describe_accuracy(end.validation),
                                      end.status.steps, end.status.skipped_steps, seconds_since_start(), best));
}

}  // namespace

void train_command(const CliRequest& request, Console& console) {
  const Group& group = request.ranks->join(request.group, console);
  group.together([&] {
    require(!request.run.out().empty() || (!request.resume && request.run.checkpoint_every() == 0),
            "{} needs --out DIR", request.resume ? "--resume" : "--checkpoint-every");
  });
  const ExecutionScope execution(request.execution());
  ImageRun job(RunConfig({request.run}),
               {request.resume, group, request.explain, true, Wording::kCommandLine, console.notifier()});
  const config::Run run = job.config().fields().run;

  announce(run, job, group.size(), console);
  const Progress end = job.train({
      .on_progress = [&](const Progress& progress) { console.progress(progress); },
      .on_epoch = [&](const Progress& progress) { report_epoch(progress, console); },
      .on_skips = [&](const Skips& skips) { report_skips(skips, console); },
      .on_validation_overflow =
          [&](const Blame& blame) {
            console.notice("validation is not finite: " + blame.message(Wording::kCommandLine));
          },
      .on_numerics = [&](int64_t step,
                         const NumericsReport& report) { report_numerics(run, job, step, report, console); },
      .on_healing =
          [&](const Healing& healing) {
            console.notice(healing.message());
            console.log(record_of(healing));
          },
  });
  if (request.explain) explain_kernels(console);
  report_end(end, run, job, group.size(), console);
}

}  // namespace mezzo
