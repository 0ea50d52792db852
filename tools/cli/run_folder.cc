#include "mezzo/tools/cli/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cmath>

#include "mezzo/framework/runtime/require.h"
#include "mezzo/tools/cli/config_file.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLast = "last.safetensors";
constexpr const char* kBest = "best.safetensors";
constexpr const char* kTop1Key = "mezzo.top1";
constexpr const char* kMetricsBytesKey = "mezzo.metrics_bytes";

double number_in(const Checkpoint& checkpoint, const char* key) {
  return checkpoint.metadata.contains(key) ? std::strtod(checkpoint.metadata.at(key).c_str(), nullptr) : 0;
}

}  // namespace

RunFolder::RunFolder(fs::path path, bool resume) : path_(std::move(path)), resume_(resume) {
  std::error_code found_by_begin;
  if (fs::is_directory(path_, found_by_begin)) claim();
}

void RunFolder::claim() {
  // Some network file systems have no locks; that is no reason to refuse.
  const bool is_taken =
      flock(lock_.emplace(path_, O_RDONLY).descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  require(!is_taken, "--out {}: another run is writing there now", path_.string());
  for (const char* name : {kLast, kBest, "metrics.jsonl"}) {
    std::error_code missing;
    const bool has_content = fs::file_size(path_ / name, missing) > 0 && !missing;
    require(resume_ || !has_content,
            "{} belongs to another run; pass --resume to go on with it, or choose another --out",
            (path_ / name).string());
  }
}

std::optional<Checkpoint> RunFolder::last_checkpoint() const {
  // The best is written first, so a run that was killed in between has no other.
  for (const char* name : {kLast, kBest}) {
    if (lock_ && resume_ && fs::exists(path_ / name)) return Checkpoint::load(path_ / name);
  }
  return std::nullopt;
}

void RunFolder::begin(const config::Run& run, const Checkpoint* continued) {
  if (!lock_) {
    std::error_code error;
    fs::create_directories(path_, error);
    require(!error, "--out {}: {}", path_.string(), error.message());
    resume_ = false;  // whatever is there now came while the data was read
    claim();
  }
  if (continued != nullptr) saved_step_ = continued->status().steps;
  if (continued != nullptr && fs::exists(path_ / kBest))
    best_top1_ = number_in(Checkpoint::load(path_ / kBest), kTop1Key);

  const fs::path config = path_ / "config.textproto";
  const std::string text = config_text(run);
  require(resume_ || !fs::exists(config) || config_text(read_config(config)) == text,
          "{} belongs to another run; choose another --out", config.string());
  write_file(config, {text});
  metrics_.emplace(path_, continued != nullptr ? continued->status() : StepStatus(),
                   continued != nullptr ? std::llround(number_in(*continued, kMetricsBytesKey)) : 0);
}

void RunFolder::note_progress(const Progress& progress) {
  if (saving_.valid() && saving_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) finish_saving();
  metrics_->note_progress(progress);
}

void RunFolder::save(Checkpoint checkpoint, const Progress& progress) {
  finish_saving();
  const bool is_best = progress.bookmark.validated && progress.validation.top1 > best_top1_;
  if (is_best) best_top1_ = progress.validation.top1;
  if (progress.bookmark.validated) checkpoint.metadata[kTop1Key] = fmt::to_string(progress.validation.top1);
  checkpoint.metadata[kMetricsBytesKey] = std::to_string(metrics_->bytes());
  saving_ = std::async(std::launch::async,
                       [folder = path_, saved = std::move(checkpoint), is_best, step = progress.status.steps] {
                         if (is_best) saved.save(folder / kBest);
                         saved.save(folder / kLast);
                         return step;
                       });
}

std::string RunFolder::finish_saving() {
  if (saving_.valid()) saved_step_ = saving_.get();
  if (saved_step_ == 0) return "There is no checkpoint yet";
  return fmt::format("{} holds step {}; --resume goes on from there", (path_ / kLast).string(), saved_step_);
}

}  // namespace mezzo
