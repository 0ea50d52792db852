#pragma once

#include "mezzo/framework/optim/kernels.h"

namespace mezzo {

// Which group moves each parameter, and what its rule keeps from step to step.
class Updates {
 public:
  // `scope` has the parameters that the groups may choose from.
  Updates(std::shared_ptr<ModelState> model, const std::vector<NamedTensor>& scope, std::vector<ParameterGroup> groups);

  // Null if no group trains it.
  const ParameterGroup* group_of(size_t slot) const;
  bool is_averaged(size_t slot) const { return plans_[slot].fixed.averaged; }

  // Of each group's rule and rates.
  std::string description() const;

  // Call these inside dispatch().
  SlotTables tables() const;
  const GroupRate& first_group() const { return rates_.front(); }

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

  // Laid out like the masters. Groups share them, as no parameter is in two.
  std::vector<Tensor> moments;
  Tensor average;  // undefined if no group keeps one
  Tensor counts;   // an int64 for each parameter: its updates so far

 private:
  void assign(size_t group, const std::vector<size_t>& choice);
  void propose_for(size_t index, const Tensor& state, std::vector<Proposal>& proposals) const;
  void pass(SlotPass::Kind kind, size_t slot, const Tensor& state, const Tensor& from, const Tensor& to,
            const ParameterUpdate* scalars = nullptr) const;

  std::shared_ptr<ModelState> model_;
  std::vector<ParameterGroup> groups_;
  std::vector<GroupRate> rates_;
  std::vector<Tensor> curves_;
  std::vector<int> group_of_;
  std::vector<SlotPlan> plans_;
  Tensor slot_of_block_;
  Tensor device_plans_;
  Tensor steps_;
  Tensor sizes_;
};

}  // namespace mezzo
