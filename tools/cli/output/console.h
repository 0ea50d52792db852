#pragma once

#include <string_view>

#include "mezzo/framework/run/record.h"
#include "mezzo/mezzo.h"

namespace mezzo {

// Where a command's words go: results to `out`, everything else to `err`.
class Console {
 public:
  Console(std::ostream& out, std::ostream& err, bool err_is_terminal)
      : out_(out), err_(err), redraws_(err_is_terminal) {}

  void notice(std::string_view text);
  std::function<void(const std::string&)> notifier() {
    return [this](const std::string& text) { notice(text); };
  }
  // Redrawn in place on a terminal; elsewhere printed every few seconds.
  void progress(const Progress& progress);
  // Likewise, once the work has taken a second.
  void progress(int64_t done, int64_t total);
  // The record as a JSON line, or else the text.
  void result(const Record& record, std::string_view text);
  // A JSON line, or nothing.
  void log(const Record& record);

  // Text for standard output that JSON has no place for.
  void heading(std::string_view text) {
    if (!json) result({}, text);
  }

  bool has_lost_output() const;

  bool json = false;
  bool quiet = false;  // for every rank but the first
  // mpirun joins what it has read of a line to whatever it reads next, from either stream. So each stream has to be
  // drained before the other is written.
  bool is_forwarded = false;

 private:
  void write_out(const std::string& lines);
  void write_err(const std::string& text);
  void clear_bar();
  void show_progress(const std::string& line, double seconds);

  std::ostream& out_;
  std::ostream& err_;
  bool redraws_;
  bool bar_is_showing_ = false;
  double last_printed_at_ = 0;
  double out_drained_at_ = 0;
};

// A dash while every step of the epoch has been skipped: "nan" would read as a ruined run.
std::string describe_loss(const Progress& progress, int decimals);

// "NVIDIA H100 (cuda:0)", or the CPU and, if it was not asked for, why.
std::string describe_device(Device device, std::string_view requested);

// Such as "top-1 91.20%", or the mean average precision where an image may have several classes.
std::string describe_accuracy(const Evaluation& evaluation);

// Names the classes that have images and none right, and returns them.
std::vector<std::string> report_classes_never_right(const Evaluation& evaluation,
                                                    const std::vector<std::string>& classes, Console& console);

// Says so if batches ran again in FP32.
void report_widening(const Evaluation& evaluation, Console& console);

// Says so if a GPU could not fuse pointwise ops.
void report_missing_compiler(Console& console);

// Lists kernel_choices().
void explain_kernels(Console& console);

}  // namespace mezzo
