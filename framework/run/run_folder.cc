#include "mezzo/framework/run/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cmath>

#include "mezzo/framework/runtime/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLast = "last.safetensors";
constexpr const char* kBest = "best.safetensors";
constexpr const char* kTop1Key = "mezzo.top1";
constexpr const char* kMeanApKey = "mezzo.mean_ap";
constexpr const char* kLossKey = "mezzo.validation_loss";
constexpr const char* kMetricsBytesKey = "mezzo.metrics_bytes";

double number_in(const Checkpoint& checkpoint, const char* key) {
  return checkpoint.metadata.contains(key) ? std::strtod(checkpoint.metadata.at(key).c_str(), nullptr) : 0;
}

// As Evaluation::score().
std::optional<double> score_of(const Checkpoint& checkpoint) {
  for (const char* key : {kTop1Key, kMeanApKey}) {
    if (checkpoint.metadata.contains(key)) return number_in(checkpoint, key);
  }
  return checkpoint.metadata.contains(kLossKey) ? std::optional(-number_in(checkpoint, kLossKey)) : std::nullopt;
}

}  // namespace

RunFolder::RunFolder(fs::path path, bool resume, Wording wording)
    : path_(std::move(path)), resume_(resume), speaks_of_flags_(wording == Wording::kCommandLine) {
  std::error_code found_by_begin;
  if (fs::is_directory(path_, found_by_begin)) claim();
}

void RunFolder::claim() {
  // Some network file systems have no locks; that is no reason to refuse.
  const bool is_taken =
      flock(lock_.emplace(path_, O_RDONLY).descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  require(!is_taken, "{} {}: another run is writing there now", option(), path_.string());
  for (const char* name : {kLast, kBest, "metrics.jsonl"}) {
    std::error_code missing;
    const bool has_content = fs::file_size(path_ / name, missing) > 0 && !missing;
    require(resume_ || !has_content, "{} belongs to another run; {} to go on with it, or choose another {}",
            (path_ / name).string(), speaks_of_flags_ ? "pass --resume" : "set resume", option());
  }
}

std::optional<Checkpoint> RunFolder::last_checkpoint() const {
  // The best is written first, so a run that was killed in between has no other.
  for (const char* name : {kLast, kBest}) {
    if (lock_ && resume_ && fs::exists(path_ / name)) return Checkpoint::load(path_ / name);
  }
  return std::nullopt;
}

// The lock is on the folder and not on its name, so writing goes through the lock's descriptor.
void RunFolder::write_within(const std::function<void(const fs::path&)>& work) const {
  const std::string held = fmt::format("/proc/self/fd/{}/", lock_->descriptor());
  const auto renamed = [&](const Error& error) { return replaced(error.what(), held, (present_path() / "").string()); };
  try {
    work(held);
  } catch (const InvalidInput& error) {
    throw InvalidInput(renamed(error));
  } catch (const MachineError& error) {
    throw MachineError(renamed(error));
  }
}

fs::path RunFolder::present_path() const {
  const std::string held = fmt::format("/proc/self/fd/{}", lock_->descriptor());
  std::error_code gone;
  return fs::equivalent(held, path_, gone) ? path_ : fs::read_symlink(held, gone);
}

void RunFolder::write(const std::string& name, const std::string& content) const {
  write_within([&](const fs::path& folder) { write_file(folder / name, {content}); });
}

void RunFolder::begin(const std::string& config, const Checkpoint* continued,
                      const std::function<void(const std::string&)>& notice) {
  if (!lock_) {
    std::error_code error;
    fs::create_directories(path_, error);
    require(!error, "{} {}: {}", option(), path_.string(), error.message());
    resume_ = false;  // whatever is there now came while the data was read
    claim();
  }
  if (continued != nullptr) saved_step_ = continued->status().steps;
  try {
    if (continued != nullptr && fs::exists(present_path() / kBest))
      best_score_ = score_of(Checkpoint::load(present_path() / kBest));
  } catch (const InvalidInput& error) {
    notice(fmt::format("{}. The best epoch from here on will replace it", error.what()));
  }

  if (!config.empty()) write("config.textproto", config);
  metrics_.emplace(present_path(), continued != nullptr ? continued->status() : StepStatus(),
                   continued != nullptr ? std::llround(number_in(*continued, kMetricsBytesKey)) : 0);
}

void RunFolder::note_progress(const Progress& progress) {
  if (saving_.valid() && saving_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) finish_saving();
  metrics_->note_progress(progress);
}

void RunFolder::save(Checkpoint checkpoint, const Progress& progress) {
  finish_saving();
  if (const Evaluation& validation = progress.validation; progress.bookmark.validated && validation.images > 0) {
    if (std::isfinite(validation.top1)) checkpoint.metadata[kTop1Key] = fmt::to_string(validation.top1);
    if (std::isfinite(validation.mean_ap)) checkpoint.metadata[kMeanApKey] = fmt::to_string(validation.mean_ap);
    if (std::isfinite(validation.loss)) checkpoint.metadata[kLossKey] = fmt::to_string(validation.loss);
  }
  const std::optional<double> score = score_of(checkpoint);
  const bool is_best = score > best_score_;
  if (is_best) best_score_ = score;
  checkpoint.metadata[kMetricsBytesKey] = std::to_string(metrics_->bytes());
  saving_ = std::async(std::launch::async,
                       [this, saved = std::move(checkpoint), is_best, step = progress.status.steps]() mutable {
                         saved.fetch_copies();
                         write_within([&](const fs::path& folder) {
                           if (is_best) saved.save(folder / kBest);
                           saved.save(folder / kLast);
                         });
                         return step;
                       });
}

std::string RunFolder::finish_saving() {
  if (saving_.valid()) saved_step_ = saving_.get();
  if (!saved_step_) return "There is no checkpoint yet";
  return fmt::format("{} holds step {}; {} goes on from there", (present_path() / kLast).string(), *saved_step_,
                     speaks_of_flags_ ? "--resume" : "resuming");
}

}  // namespace mezzo
