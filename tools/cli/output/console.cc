#include "mezzo/tools/cli/output/console.h"
#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <ostream>
#include <thread>
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/graph/codegen.h"
#include "mezzo/framework/runtime/util/text.h"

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

// Standard error is a pipe then, which tells what is left in it.
void Console::write_out(const std::string& lines) {
  clear_bar();
  const double patience = seconds_since_start() + 5;
  for (int unread = 0;
       is_forwarded && ioctl(STDERR_FILENO, FIONREAD, &unread) == 0 && unread > 0 && seconds_since_start() < patience;)
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  out_ << lines << std::flush;
  // Standard output is a terminal, which does not. It is read 4 KiB at a time, and gets far longer than that takes.
  const double now = seconds_since_start();
  out_drained_at_ = std::min(std::max(out_drained_at_, now + 0.02) + 1e-5 * static_cast<double>(lines.size()), now + 1);
}

void Console::write_err(const std::string& text) {
  if (is_forwarded) std::this_thread::sleep_for(std::chrono::duration<double>(out_drained_at_ - seconds_since_start()));
  err_ << text << std::flush;
}

void Console::clear_bar() {
  if (std::exchange(bar_is_showing_, false)) write_err("\r\33[K");
}

void Console::notice(std::string_view text) {
  if (quiet) return;
  clear_bar();
  write_err(escape_controls(text, "\n") + '\n');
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
    write_err("\r\33[?7l" + line + "\33[K\33[?7h");
    bar_is_showing_ = true;
  } else if (last_printed_at_ == 0 || seconds >= last_printed_at_ + kSecondsBetweenLines) {
    last_printed_at_ = seconds;
    notice(line);
  }
}

void Console::log(const Record& record) {
  if (json && !quiet) write_out(json_line(record));
}

void Console::result(const Record& record, std::string_view text) {
  if (quiet) return;
  if (json) return log(record);
  write_out(escape_controls(text, "\n\t") + '\n');
}

std::string describe_loss(const Progress& progress, int decimals) {
  return std::isnan(progress.loss) ? "-" : fmt::format("{:.{}f}", progress.loss, decimals);
}

std::string describe_device(Device device, std::string_view requested) {
  if (device.is_planned()) return device.description();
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

void report_missing_compiler(Console& console) {
  const auto found = std::ranges::find(kernel_choices(), kWithoutCompiler, &KernelChoice::problem);
  if (found != kernel_choices().end())
    console.notice(fmt::format("Warning: pointwise ops ran one by one, which is slower. {}", found->reason));
}

void explain_kernels(Console& console) {
  for (const auto& [problem, kernel, reason] : kernel_choices())
    console.notice(fmt::format("{}\n    {}: {}", problem, kernel, reason));
}

}  // namespace mezzo
