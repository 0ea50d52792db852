#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "mezzo/framework/runtime/device/device.h"

namespace mezzo {

// Which of several processes this is.
struct Shard {
  int rank = 0;
  int ranks = 1;
};

struct GroupOptions {
  // A rank that waits this long for the others throws MachineError.
  double timeout_seconds = 300;
  // Gradients travel in buckets of about this size.
  int64_t bucket_bytes = 25 << 20;
};

class World;

// The processes that train one model together. Copies share them. Every rank must make the same calls that involve the
// others, in the same order and from one thread at a time.
class Group {
 public:
  // This process alone.
  Group() = default;
  // Those that mpirun or srun started, through Open MPI. Without a launcher it is this process alone, and loads
  // nothing.
  static Group join(const GroupOptions& options = {});

  bool is_launched() const { return world_ != nullptr; }
  Shard shard() const;
  int rank() const { return shard().rank; }
  int size() const { return shard().ranks; }
  // A GPU by this rank's place on its machine, or else the CPU.
  Device device() const;

  // Every rank's text, by rank.
  std::vector<std::string> gather(const std::string& own) const;
  // Throws InvalidInput on all ranks, with both descriptions, unless all give the same.
  void require_alike(const std::string& description) const;
  int64_t smallest(int64_t own) const;
  // Runs `work`. If it throws an Error on any rank, that of the lowest is thrown on all.
  void together(const std::function<void()>& work) const;

  // The last copy waits for the other ranks to end too, unless an exception is on its way or this was called.
  void abandon() const;

  // For Mezzo's own layers.
  const std::shared_ptr<World>& world() const { return world_; }

 private:
  std::shared_ptr<World> world_;
};

}  // namespace mezzo
