#include "mezzo/framework/run/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cmath>

#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLast = "last.safetensors";
constexpr const char* kBest = "best.safetensors";
constexpr const char* kSound = "sound.safetensors";
constexpr const char* kTop1Key = "mezzo.top1";
constexpr const char* kMeanApKey = "mezzo.mean_ap";
constexpr const char* kLossKey = "mezzo.validation_loss";
constexpr const char* kMetricsBytesKey = "mezzo.metrics_bytes";

double number_in(const Checkpoint& checkpoint, const char* key) {
  return checkpoint.metadata.contains(key) ? std::strtod(checkpoint.metadata.at(key).c_str(), nullptr) : 0;
}

// Its score is as Evaluation::score().
std::optional<Progress::Best> best_in(const Checkpoint& checkpoint) {
  for (const char* key : {kTop1Key, kMeanApKey, kLossKey}) {
    if (checkpoint.metadata.contains(key))
      return Progress::Best{number_in(checkpoint, key) * (key == kLossKey ? -1 : 1), checkpoint.status().steps};
  }
  return std::nullopt;
}

// A checkpoint is replaced and never changed, so a second name for it costs nothing where the file system has those.
void keep_as_sound(const fs::path& folder) {
  const fs::path last = folder / (fs::exists(folder / kLast) ? kLast : kBest);
  const fs::path draft = folder / (std::string(kSound) + ".part");
  std::error_code error;
  fs::remove(draft, error);
  fs::create_hard_link(last, draft, error);
  if (error) fs::copy_file(last, draft, error);
  if (!error) fs::rename(draft, folder / kSound, error);
  require<MachineError>(!error, "{}: {}", (folder / kSound).string(), error.message());
  fs::remove(draft, error);  // renaming leaves it, if both were one file already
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

fs::path RunFolder::last_checkpoint() const {
  // The best is written first, so a run that was killed in between has no other.
  for (const char* name : {kLast, kBest}) {
    if (lock_ && resume_ && fs::exists(path_ / name)) return path_ / name;
  }
  return {};
}

fs::path RunFolder::sound_checkpoint() const {
  return !last_checkpoint().empty() && fs::exists(path_ / kSound) ? path_ / kSound : fs::path();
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

RunFolder::Mark RunFolder::mark_of(const Checkpoint& checkpoint) {
  return {checkpoint.status(), std::llround(number_in(checkpoint, kMetricsBytesKey))};
}

void RunFolder::begin_afresh(const std::string& config, Checkpoint start) {
  if (!lock_) {
    std::error_code error;
    fs::create_directories(path_, error);
    require(!error, "{} {}: {}", option(), path_.string(), error.message());
    resume_ = false;  // whatever is there now came while the data was read
    claim();
  }
  config_ = config;
  sound_ = mark_of(start);
  metrics();
  saving_ = std::async(std::launch::async, [this, saved = std::move(start)]() mutable {
    saved.fetch_copies();
    write_within([&](const fs::path& folder) { saved.save(folder / kSound); });
    return std::optional<Mark>();
  });
}

void RunFolder::begin_after(const std::string& config, const Checkpoint& continued, const Checkpoint* sound,
                            const std::function<void(const std::string&)>& notice) {
  config_ = config;
  last_ = mark_of(continued);
  sound_ = mark_of(sound != nullptr ? *sound : continued);
  try {
    if (fs::exists(present_path() / kBest)) best_ = best_in(Checkpoint::load(present_path() / kBest));
  } catch (const InvalidInput& error) {
    notice(fmt::format("{}. The best epoch from here on will replace it", error.what()));
  }
}

MetricsLog& RunFolder::metrics() {
  if (metrics_) return *metrics_;
  if (!config_.empty()) write("config.textproto", config_);
  return metrics_.emplace(present_path(), last_.value_or(Mark()).status, last_.value_or(Mark()).metrics_bytes);
}

void RunFolder::note_progress(const Progress& progress) {
  if (saving_.valid() && saving_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) finish_saving();
  metrics().note_progress(progress);
}

void RunFolder::save(Checkpoint checkpoint, const Progress& progress) {
  finish_saving();
  const bool last_is_sound = last_ && last_->status.steps == progress.sound_step;
  if (last_is_sound) sound_ = *last_;
  if (progress.went_back) metrics().go_back(progress.status, sound_.metrics_bytes);
  if (const Evaluation& validation = progress.validation; progress.bookmark.validated && validation.images > 0) {
    if (std::isfinite(validation.top1)) checkpoint.metadata[kTop1Key] = fmt::to_string(validation.top1);
    if (std::isfinite(validation.mean_ap)) checkpoint.metadata[kMeanApKey] = fmt::to_string(validation.mean_ap);
    if (std::isfinite(validation.loss)) checkpoint.metadata[kLossKey] = fmt::to_string(validation.loss);
  }
  const std::optional<Progress::Best> own = best_in(checkpoint);
  const bool is_best = own && !progress.bookmark.blown_up && (!best_ || own->score > best_->score);
  if (is_best) best_ = own;
  checkpoint.metadata[kMetricsBytesKey] = std::to_string(metrics().bytes());
  saving_ = std::async(std::launch::async, [this, saved = std::move(checkpoint), is_best, last_is_sound]() mutable {
    saved.fetch_copies();
    write_within([&](const fs::path& folder) {
      if (last_is_sound) keep_as_sound(folder);
      if (is_best) saved.save(folder / kBest);
      saved.save(folder / kLast);
    });
    return std::optional(mark_of(saved));
  });
}

std::string RunFolder::finish_saving() {
  if (const std::optional<Mark> saved = saving_.valid() ? saving_.get() : std::nullopt) last_ = saved;
  if (!last_) return "There is no checkpoint yet";
  return fmt::format("{} holds step {}; {} goes on from there", (present_path() / kLast).string(), last_->status.steps,
                     speaks_of_flags_ ? "--resume" : "resuming");
}

void RunFolder::finish() {
  finish_saving();
  std::error_code harmless;
  if (metrics_) write_within([&](const fs::path& folder) { fs::remove(folder / kSound, harmless); });
}

}  // namespace mezzo
