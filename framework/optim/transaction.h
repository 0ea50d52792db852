#pragma once

#include <memory>
#include <optional>

#include "mezzo/framework/optim/guests.h"
#include "mezzo/framework/optim/unadded_gradients.h"
#include "mezzo/framework/optim/updates.h"

namespace mezzo {

// What an Optimizer does around its updates: it scales the loss, scans the step, decides, and commits or rolls back.
class Transaction : public std::enable_shared_from_this<Transaction> {
 public:
  // Those that share a loss, and so a decision. The first one's scale is used.
  using Partners = std::vector<std::shared_ptr<Transaction>>;

  Transaction(Module& module, const std::vector<ParameterGroup>& groups, const OptimizerOptions& options);
  ~Transaction();
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;

  // With `shares`, other ranks hear of the gradients while backward runs.
  static void backward(const Partners& partners, const Tensor& loss, const Tensor& weight, bool shares);
  void step();
  // It pauses if the other has paused or halted.
  void wait_for(const Transaction& other) const { take_from(other, PartnerPass::Kind::kWait); }
  // Drops a step that has begun.
  void abandon();
  void distribute(const Group& group);
  // From the next step on, with no wait for the device.
  void retune(const std::vector<GroupSettings>& settings);

  // These wait for the device.
  StepState read() const;
  void write(const StepState& state) const;
  void restore(const StepStatus& status, const LossScaler& scaler);
  void swap_average();
  bool holds_average() const { return holds_average_; }

  ModelState& model() const { return *model_; }
  // The other models of its last step.
  std::vector<std::shared_ptr<ModelState>> guests() const { return guests_.last(); }
  const Group& group() const { return group_; }
  // Laid out for what is frozen now.
  Updates& updates();
  const LossScaleOptions& loss_scale() const { return limits_.loss_scale; }
  // Where the StepState lies.
  const Tensor& state() const { return state_; }

 private:
  // What lasts from a step's scan to its commit.
  struct Scanned {
    std::shared_ptr<const UnaddedGradients> unadded;
    Tensor terms;
    Tensor scans;
    std::vector<Updates::Proposal> proposals;
  };

  void check_loss(const Tensor& loss, const Tensor& weight) const;
  void scale_if_fp16(const Tensor& loss);
  Tensor scale() const;
  void begin_gradients();
  void end_gradients();
  bool trains(const Node& leaf) const;
  Tensor seed_for(const Tensor& loss, const Tensor& weight);
  void take_from(const Transaction& other, PartnerPass::Kind kind) const;
  Scanned scan(bool with_guests);
  void decide(const Scanned& scanned, bool dry) const;
  void commit(const Scanned& scanned);
  StepMemory memory(const Tensor& terms) const;
  StepMemory own_memory(const Tensor& terms) const;

  std::shared_ptr<ModelState> model_;
  Updates updates_;
  StepLimits limits_;
  Tensor state_;
  Tensor scale_;  // within it
  Guests guests_;
  Group group_;
  std::unique_ptr<Reducer> reducer_;
  std::weak_ptr<const UnaddedGradients> unadded_;
  std::vector<std::weak_ptr<Transaction>> partners_;  // with itself, from backward until the step
  // While the default scale is none: the scaler to go on with when FP16 turns up.
  std::optional<LossScaler> dormant_;
  bool has_own_gradients_ = false;
  bool has_gradients_ = false;
  bool was_decided_by_partner_ = false;
  bool holds_average_ = false;
  uint64_t stamp_of_last_decision_ = 0;
  // The ops of the last backward pass, and those behind its loss, of which some may have run only since.
  OverflowQuery of_last_backward_;
};

}  // namespace mezzo
