#include "mezzo/framework/run/metrics_log.h"

#include <absl/crc/crc32c.h>
#include <fcntl.h>
#include <fmt/format.h>

#include <bit>
#include <chrono>

#include "mezzo/framework/run/events.pb.h"

namespace mezzo {
namespace {

constexpr int kAppend = O_WRONLY | O_CREAT | O_APPEND;

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// In an event file, each length and each event is followed by its CRC-32C, masked like this.
std::string with_checksum(const std::string& bytes) {
  return bytes + bytes_of(std::rotr(static_cast<uint32_t>(absl::ComputeCrc32c(bytes)), 15) + 0xA282EAD8U);
}

}  // namespace

// Each start has an event file of its own, which TensorBoard reads in the order of their names.
MetricsLog::MetricsLog(const std::filesystem::path& folder, const StepStatus& status, int64_t kept_bytes)
    : lines_(folder / "metrics.jsonl", kAppend),
      events_(folder / fmt::format("events.out.tfevents.{:.6f}.mezzo", seconds_since_1970()), kAppend) {
  events::Event version;
  version.set_file_version("brain.Event:2");
  write(version);
  go_back(status, kept_bytes);
}

// TensorBoard forgets the later steps when it meets a start.
void MetricsLog::go_back(const StepStatus& status, int64_t kept_bytes) {
  at_last_point_ = status;
  if (kept_bytes < bytes()) lines_.truncate(kept_bytes);
  events::Event start;
  start.set_step(status.steps + 1);
  start.mutable_session_log()->set_status(events::SessionLog::start);
  write(start);
}

void MetricsLog::note_progress(const Progress& progress) {
  if (progress.seconds >= seconds_at_last_point_ + 1) add_point(progress);
}

void MetricsLog::note_epoch(const Progress& progress) {
  if (progress.status.steps > at_last_point_.steps) add_point(progress);
  lines_.write(json_line(record_of("epoch", progress)));
  if (progress.validation.images == 0) return;
  write_scalars(progress.status.steps,
                {{"validation/loss", progress.validation.loss}, {"validation/accuracy", progress.validation.top1}});
  if (std::isfinite(progress.validation.mean_ap))
    write_scalars(progress.status.steps, {{"validation/mean_ap", progress.validation.mean_ap}});
}

void MetricsLog::add_point(const Progress& progress) {
  const StepStatus& status = progress.status;
  // The mean since the last point; NaN if all those steps were skipped.
  const double loss = (status.loss_total - at_last_point_.loss_total) /
                      static_cast<double>(status.updates() - at_last_point_.updates());
  at_last_point_ = status;
  seconds_at_last_point_ = progress.seconds;
  lines_.write(json_line({{"event", "progress"},
                          {"epoch", progress.epoch},
                          {"steps", status.steps},
                          {"skipped_steps", status.skipped_steps},
                          {"loss_scale", status.loss_scale},
                          {"lr", status.lr},
                          {"loss", loss},
                          {"images_per_s", progress.images_per_second}}));
  write_scalars(status.steps, {{"train/loss", loss},
                               {"train/lr", status.lr},
                               {"train/loss_scale", status.loss_scale},
                               {"train/skipped_steps", status.skipped_steps},
                               {"train/images_per_s", progress.images_per_second}});
}

void MetricsLog::write_scalars(int64_t step, const std::vector<std::pair<std::string, double>>& scalars) const {
  events::Event event;
  event.set_step(step);
  for (const auto& [tag, number] : scalars) {
    events::Summary::Value& value = *event.mutable_summary()->add_value();
    value.set_tag(tag);
    value.set_simple_value(static_cast<float>(number));
  }
  write(event);
}

void MetricsLog::write(events::Event& event) const {
  event.set_wall_time(seconds_since_1970());
  const std::string bytes = event.SerializeAsString();
  events_.write(with_checksum(bytes_of(uint64_t{bytes.size()})) + with_checksum(bytes));
}

}  // namespace mezzo
