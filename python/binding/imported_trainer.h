#pragma once

#include "mezzo/framework/train/fed_steps.h"
#include "mezzo/mezzo.h"

namespace mezzo {

// The C++ side of mezzo.Trainer: one network, as several graphs that PyTorch has exported. A training graph's first
// output is its loss. Every call must come from one thread.
class ImportedTrainer {
 public:
  struct Options {
    std::string device;
    std::string precision;
    float clip_norm = 0;
    int64_t accumulate = 1;
    std::vector<std::string> fp32_layers;
    std::optional<LoraOptions> lora;
    uint64_t seed = 0;
  };

  struct UserGroup {
    std::string rule;  // "sgd", "nesterov", "adam" or "adamw"
    std::set<std::string> parameters;
  };

  // Of one parameter, in PyTorch's layout.
  struct Moments {
    int64_t updates;
    std::vector<Tensor> values;
  };

  ImportedTrainer(const std::string& file, Options options, const Group& group);

  // As OnnxModel's. Throws InvalidInput if it alone has one of the `trained` parameters.
  void add_graph(const std::string& file, size_t number, const std::set<std::string>& trained);
  void make_optimizer(const std::vector<UserGroup>& groups, const std::map<std::string, Moments>& state);
  // All other parameters train, if a group has them, and all other layers are in training mode.
  void set_roles(const std::set<std::string>& frozen, const std::set<std::string>& evaluating);

  void step(size_t graph, const std::vector<Tensor>& batch, const std::vector<GroupSettings>& settings,
            CUstream_st* stream);
  // The results are on the host.
  std::vector<Tensor> infer(size_t graph, const std::vector<Tensor>& batch, CUstream_st* stream);

  // These wait for the steps so far.
  StepStatus status();
  std::map<std::string, Tensor> weights();
  std::map<std::string, Moments> moments();
  void save(const std::string& file);
  void save_adapters(const std::string& folder);
  // With no optimizer, it takes only the weights.
  void restore(const Checkpoint& checkpoint);

  // Each message since the last call, with whether it is a warning.
  std::vector<std::pair<bool, std::string>> take_messages() { return std::exchange(messages_, {}); }

 private:
  // By each name of each parameter. An adapter goes by the weight that it is for.
  bool is_among(const std::string& parameter, const std::set<std::string>& names) const;
  void start_steps();
  void note_skips(const Skips& skips);

  Options options_;
  Group group_;
  OnnxModel model_;
  std::unique_ptr<Optimizer> optimizer_;
  std::map<size_t, size_t> graphs_{{0, 0}};  // Python's numbers, which leave out imports that it gave up
  std::vector<size_t> groups_in_use_;
  std::vector<std::pair<bool, std::string>> messages_;
  std::unique_ptr<FedSteps> steps_;
};

}  // namespace mezzo
