#pragma once

#include <map>
#include "mezzo/framework/optim/kernels.h"
#include "mezzo/framework/optim/shards.h"

namespace mezzo {

// Which group moves each parameter, and what its rule keeps from step to step.
class Updates {
 public:
  // `scope` has the parameters that the groups may choose from.
  Updates(std::shared_ptr<ModelState> model, const std::vector<NamedTensor>& scope, std::vector<ParameterGroup> groups,
          Group sharded_over);
  ~Updates();
  Updates(const Updates&) = delete;
  Updates& operator=(const Updates&) = delete;

  // Lays what it keeps out as the model's row now is, and says whether that has changed.
  bool follow_row();
  // What it keeps of a parameter: its moments from 0, and then kAverage. On the host for one that has left the row, and
  // undefined if that has never been updated. Sharded moments must have been consolidated.
  static constexpr int kAverage = -1;
  Tensor kept(size_t slot, int which) const;
  std::vector<int> kinds_kept(size_t slot) const;
  // Undefined values stand for those of a parameter that has never been updated.
  void set_kept(size_t slot, int which, const Tensor& values);
  // With shards, every rank must call it. It holds until the moments are written or the function that outdater() gives
  // is called.
  void consolidate();
  std::function<void()> outdater() const;
  const Shards& shards() const { return shards_; }
  std::vector<int64_t> read_counts() const;
  // Whether the parameters of its layer have an average, or else all that train.
  bool averages_buffer(size_t buffer) const;
  // Sets the largest rate and decay.
  void bound(StepLimits& limits) const;

  // For each group, in order with the queued work. They hold for all its parameters alike.
  void retune(const std::vector<GroupSettings>& settings);

  // Null if no group trains it.
  const ParameterGroup* group_of(size_t slot) const;
  bool is_averaged(size_t slot) const { return plans_[slot].fixed.averaged; }

  // Of each group's rule and rates.
  std::string description() const;

  // Call these inside dispatch().
  SlotTables tables() const;
  const GroupRate& last_group() const { return rates_.back(); }

  struct Proposal {
    size_t slot;
    Tensor target;
    Tensor values;
  };
  bool has_composed() const;
  // Runs the composed rules after a dry decision, and lets what is not finite among their results spoil the step.
  std::vector<Proposal> propose(const Tensor& state) const;
  // After the decision.
  void adopt(const std::vector<Proposal>& proposals, const Tensor& state) const;

  // Laid out like this rank's part of the masters. Groups share them, as no parameter is in two.
  std::vector<Tensor> moments;
  Tensor average;          // like all the masters; undefined if no group keeps one
  Tensor average_buffers;  // likewise, laid out like the buffers
  Tensor counts;           // an int64 for each parameter: its updates so far

 private:
  void assign(size_t group, const std::vector<size_t>& choice);
  Shards::Range own_part_of(size_t slot) const;
  void propose_for(size_t index, const Tensor& state, std::vector<Proposal>& proposals) const;
  void pass(SlotPass::Kind kind, size_t slot, const Tensor& state, const Tensor& from, const Tensor& to,
            const ParameterUpdate* scalars = nullptr) const;

  std::shared_ptr<ModelState> model_;
  std::vector<ParameterGroup> groups_;
  Shards shards_;
  std::shared_ptr<std::vector<Tensor>> consolidated_ = std::make_shared<std::vector<Tensor>>();
  std::vector<GroupRate> rates_;
  std::vector<GroupSettings> settings_;  // the last that retune() has sent
  std::vector<Tensor> curves_;
  std::vector<int> group_of_;
  std::vector<SlotPlan> plans_;
  int64_t arrangement_ = -1;
  std::vector<int64_t> offsets_;  // in that arrangement
  std::map<std::pair<size_t, int>, Tensor> parked_;
  Tensor slot_of_block_;
  Tensor device_plans_;
  Tensor steps_;
  Tensor sizes_;
};

}  // namespace mezzo
