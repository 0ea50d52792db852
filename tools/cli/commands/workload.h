#pragma once

#include "mezzo/tools/cli/commands/commands.h"

namespace mezzo {

// A model's training step on one batch of random data. The defaults are the workloads of docs/performance.md.
class Workload {
 public:
  Workload(const config::Run& run, const Group& group);

  void step();
  std::string description(std::string_view requested_device) const;

  std::string name;
  int64_t side;
  int64_t batch_size;
  std::unique_ptr<Module> model;
  Sgd optimizer;

 private:
  Batch batch_;
};

}  // namespace mezzo
