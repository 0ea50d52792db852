#pragma once

#include "mezzo/framework/distributed/group.h"
#include "mezzo/framework/tensor/tensor.h"

struct ompi_communicator_t;
struct ompi_request_t;

namespace mezzo {

// The ranks as MPI sees them. No call waits past the timeout; after one has failed, all do.
class World {
 public:
  explicit World(const GroupOptions& group_options);
  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  std::vector<std::string> gather(const std::string& own);
  // From rank 0, on any device.
  void broadcast(const Tensor& tensor);
  // For one on the CPU.
  void start_broadcast(const Tensor& tensor, int root);
  // Starts replacing FP32 values on the CPU with their sums over the ranks.
  void start_sum(const Tensor& values);
  void finish();

  [[noreturn]] void fail_for_silence();

  GroupOptions options;
  Shard shard;
  int local_rank = 0;
  bool broken = false;
  bool has_failed_together = false;  // so every rank knows of the error

 private:
  void check(int status, const char* function);
  // `owner` holds the memory that it works on.
  void start(std::shared_ptr<void> owner, const std::function<void(ompi_request_t**)>& collective);
  bool are_done();

  ompi_communicator_t* ranks_ = nullptr;
  bool started_mpi_ = false;
  std::vector<ompi_request_t*> requests_;
  std::vector<std::shared_ptr<void>> in_use_;
};

}  // namespace mezzo
