#include "mezzo/framework/distributed/group.h"

#include <algorithm>
#include <cstdlib>

#include "mezzo/framework/distributed/world.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

int number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? 0 : static_cast<int>(std::strtol(text, nullptr, 10));
}

int gpu_count() {
  for (int count = 0;; ++count) {
    try {
      Device::cuda(count);
    } catch (const InvalidInput&) {
      return count;
    }
  }
}

}  // namespace

Group Group::join(const GroupOptions& options) {
  require(options.timeout_seconds > 0 && options.bucket_bytes > 0, "a group's timeout and bucket size must be above 0");
  const int by_mpirun = number_in("OMPI_COMM_WORLD_SIZE");
  const int by_others = std::max(number_in("SLURM_STEP_NUM_TASKS"), number_in("PMI_SIZE"));
  require<MachineError>(
      by_mpirun > 0 || environment_variable("TORCHELASTIC_RUN_ID").empty() || number_in("WORLD_SIZE") <= 1,
      "torchrun started {} processes, which would each train alone; use Open MPI's mpirun", number_in("WORLD_SIZE"));
  const int started = by_mpirun > 0 ? by_mpirun : by_others;
  Group group;
  if (by_mpirun == 0 && by_others <= 1) return group;
  static std::weak_ptr<World> joined;
  group.world_ = joined.lock();
  if (!group.world_) joined = group.world_ = std::make_shared<World>(options);
  group.world_->options = options;
  require<MachineError>(group.size() == started,
                        "{} processes were started, but Open MPI finds {}; use its own mpirun, or srun --mpi=pmix",
                        started, group.size());
  return group;
}

Shard Group::shard() const { return world_ ? world_->shard : Shard(); }

Device Group::device() const {
  const int gpus = gpu_count();
  return gpus == 0 ? Device::cpu() : Device::cuda(world_ ? world_->local_rank % gpus : 0);
}

std::vector<std::string> Group::gather(const std::string& own) const {
  return world_ ? world_->gather(own) : std::vector{own};
}

void Group::require_alike(const std::string& description) const {
  const std::vector<std::string> all = gather(description);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    world_->has_failed_together = true;
    fail("ranks must train alike, but rank 0 has {}, and rank {} has {}", all[0], rank, all[rank]);
  }
}

int64_t Group::smallest(int64_t own) const {
  for (const std::string& text : gather(std::to_string(own))) own = std::min<int64_t>(own, std::stoll(text));
  return own;
}

void Group::together(const std::function<void()>& work) const {
  if (size() == 1) return work();
  std::string outcome;
  try {
    work();
  } catch (const Error& error) {
    outcome = fmt::format("{}{}", dynamic_cast<const InvalidInput*>(&error) != nullptr ? 'I' : 'M', error.what());
  }
  const std::vector<std::string> all = gather(outcome);
  const auto failed = std::ranges::find_if(all, [](const std::string& text) { return !text.empty(); });
  if (failed == all.end()) return;
  world_->has_failed_together = true;
  const bool on_all = std::ranges::count(all, *failed) == size();
  const std::string message = (on_all ? "" : fmt::format("rank {}: ", failed - all.begin())) + failed->substr(1);
  if (failed->front() == 'I') throw InvalidInput(message);
  throw MachineError(message);
}

void Group::abandon() const {
  if (world_) world_->broken = true;
}

}  // namespace mezzo
