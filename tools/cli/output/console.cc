#include "mezzo/tools/cli/output/console.h"
#include <fmt/format.h>

#include <cmath>
#include <ostream>
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/text.h"

namespace mezzo {
namespace {

std::string progress_line(const Progress& progress) {
  constexpr int64_t kWidth = 10;
  const StepStatus& status = progress.status;
  const auto left = std::llround(progress.seconds_left);
  return fmt::format("[{:<{}}] {}/{} loss {} scale {:g} skipped {} {:.0f} images/s {}:{:02} left",
                     std::string(kWidth * status.steps / progress.total_steps, '='), kWidth, progress.epoch,
                     progress.total_epochs, describe_loss(progress, 3), status.loss_scale, status.skipped_steps,
                     progress.images_per_second, left / 60, left % 60);
}

}  // namespace

void Console::clear_bar() {
  if (std::exchange(bar_is_showing_, false)) err_ << "\r\33[K" << std::flush;
}

void Console::notice(std::string_view text) {
  if (quiet) return;
  clear_bar();
  err_ << escape_controls(text, "\n") << '\n' << std::flush;
}

bool Console::has_lost_output() const { return !out_.flush(); }

void Console::progress(const Progress& progress) { show_progress(progress_line(progress), progress.seconds); }

void Console::progress(int64_t done, int64_t total) {
  const double seconds = seconds_since_start();
  if (seconds < 1 || (redraws_ && seconds < last_printed_at_ + 0.1)) return;
  show_progress(fmt::format("{} of {} files", done, total), seconds);
  if (redraws_) last_printed_at_ = seconds;
}

void Console::show_progress(const std::string& line, double seconds) {
  if (quiet) return;
  constexpr double kSecondsBetweenLines = 10;
  if (redraws_) {
    // Wrapping is off meanwhile, or a narrow terminal would fill with old bars.
    err_ << "\r\33[?7l" << line << "\33[K\33[?7h" << std::flush;
    bar_is_showing_ = true;
  } else if (last_printed_at_ == 0 || seconds >= last_printed_at_ + kSecondsBetweenLines) {
    last_printed_at_ = seconds;
    notice(line);
  }
}

void Console::log(const Record& record) {
  if (!json || quiet) return;
  clear_bar();
  out_ << json_line(record) << std::flush;
}

void Console::result(const Record& record, std::string_view text) {
  if (quiet) return;
  if (json) return log(record);
  clear_bar();
  out_ << escape_controls(text, "\n\t") << '\n' << std::flush;
}

std::string describe_loss(const Progress& progress, int decimals) {
  return std::isnan(progress.loss) ? "-" : fmt::format("{:.{}f}", progress.loss, decimals);
}

std::string describe_device(Device device, std::string_view requested) {
  if (device.is_cuda()) return fmt::format("{} ({})", device.description(), device.name());
  return device.description() + (requested == "cpu" ? "" : fmt::format(" (no GPU: {})", why_no_gpu()));
}

std::string describe_accuracy(const Evaluation& evaluation) {
  return std::isfinite(evaluation.mean_ap) ? fmt::format("mean AP {:.2f}%", evaluation.mean_ap)
                                           : fmt::format("top-1 {:.2f}%", evaluation.top1);
}

std::vector<std::string> report_classes_never_right(const Evaluation& evaluation,
                                                    const std::vector<std::string>& classes, Console& console) {
  std::vector<std::string> names;
  for (size_t i = 0; i < std::min(evaluation.classes.size(), classes.size()); ++i) {
    if (evaluation.classes[i].recall() == 0) names.push_back(classes[i]);
  }
  if (!names.empty())
    console.notice(fmt::format("Warning: no image is right in {} of {} classes: {}. Balanced accuracy is {:.2f}%",
                               names.size(), classes.size(), first_few(names), evaluation.balanced_accuracy));
  return names;
}

void report_widening(const Evaluation& evaluation, Console& console) {
  if (const int64_t count = evaluation.widened_batches; count > 0)
    console.notice(
        fmt::format("{} batch{} overflowed in evaluation, and ran again in FP32", count, count == 1 ? "" : "es"));
}

void explain_kernels(Console& console) {
  for (const auto& [problem, kernel, reason] : kernel_choices())
    console.notice(fmt::format("{}\n    {}: {}", problem, kernel, reason));
}

}  // namespace mezzo
