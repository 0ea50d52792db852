#pragma once

#include "mezzo/tools/cli/commands/commands.h"

namespace mezzo {

// A model and one batch of random data. The defaults are the workloads of docs/performance.md.
class Workload {
 public:
  Workload(const CliRequest& request, const Group& group);

  Tensor loss() const;
  Optimizer make_optimizer(const Group& group) const;
  void step(Optimizer& optimizer) const;
  std::string description() const;

  config::Run run;  // with the model and the batch's size set
  Size2 size = 0;
  int64_t length = 0;  // for a language model
  std::unique_ptr<Module> model;

 private:
  void import_model(const CliRequest& request, Device device);
  void build_model(const CliRequest& request, Device device);

  Batch batch_;
  std::vector<Tensor> inputs_;  // of an ONNX file
};

}  // namespace mezzo
